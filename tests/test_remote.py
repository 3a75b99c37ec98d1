"""The remote model against a small server with faults. Pauses are recorded, and not waited for."""

import logging
import sqlite3
import sys
import time
from email.utils import formatdate
from pathlib import Path

import numpy as np
import pytest
import torch
from models import linear_model, rows_for

import brinkline as bl

sys.path.insert(0, str(Path(__file__).parents[1] / "papers"))
from bb_service import Handler, served

MODEL = linear_model(features=6, classes=3)
X, Y = rows_for(MODEL, rows=8)
WEIGHT, BIAS = (value.detach().numpy() for value in MODEL.parameters())
TOKEN = "s3cret/Token+1"


def labels(rows):
    return (rows.reshape(len(rows), -1) @ WEIGHT.T + BIAS).argmax(1)


class Faulty(Handler):
    """The server's `fault` gets each request first, and may return what to reply."""

    def infer(self, rows):
        self.server.requests.append((self.headers, rows))
        fault = self.server.fault(rows)
        if fault == "hang":
            self.rfile.read(1)  # until the client gives up
        if fault in ("hang", "drop"):
            self.close_connection = True
        elif fault:
            self.reply(*fault)
        else:
            super().infer(rows)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("BRINKLINE_ANSWERS", str(tmp_path / "answers"))
    monkeypatch.delenv("BRINKLINE_TOKEN", raising=False)
    with served(labels, Faulty) as server:
        server.requests, server.fault, server.pauses = [], lambda rows: None, []
        monkeypatch.setattr(time, "sleep", server.pauses.append)
        yield server


def in_turn(*faults):
    left = iter(faults)
    return lambda rows: next(left, None)


def stored_answers(tmp_path):
    (file,) = (tmp_path / "answers").glob("*.sqlite")
    return sqlite3.connect(file).execute("SELECT COUNT(*) FROM answers").fetchone()[0]


def test_a_service_is_attacked_as_the_function_itself_is(server):
    local = bl.evaluate(labels, (X, Y), eps=0.08, queries=150)

    result = bl.evaluate(server.address, (X, Y), eps=0.08, queries=150)

    assert torch.equal(result.adversarial, local.adversarial)
    assert server.answered == result.cost.forward_passes <= 150 * len(X)
    assert len(server.requests) < server.answered / 4


def test_passing_faults_are_retried_with_growing_pauses(server):
    server.fault = in_turn(({}, 503), "drop", (b"<html>",), ({}, 500))
    assert torch.equal(bl.RemoteModel(server.address, backoff=1)(X)[:, 0], Y)
    assert [int(pause) for pause in server.pauses] == [1, 2, 4, 8]


@pytest.mark.parametrize(("fault", "cause"), [(({}, 502), "status 502"), ("hang", "ReadTimeout")])
def test_retries_are_bounded(server, monkeypatch, fault, cause):
    monkeypatch.setenv("BRINKLINE_RETRIES", "2")
    server.fault = lambda rows: fault
    with pytest.raises(bl.InputError, match=f"3 times in a row, at last with .*({cause}|Timeout)"):
        bl.RemoteModel(server.address, timeout=0.3 if fault == "hang" else None)(X)
    assert len(server.requests) <= 3


def test_retry_after_is_obeyed_in_seconds_and_as_a_date(server):
    date = formatdate(time.time() + 200, usegmt=True)
    server.fault = in_turn(*(({}, 429, {"Retry-After": wait}) for wait in ("17", date, "9999")))
    with pytest.raises(bl.InputError, match="pause of 9,999 seconds"):
        bl.RemoteModel(server.address)(X)
    assert server.pauses == [17, pytest.approx(200, abs=60)]


def test_a_date_without_a_zone_is_in_utc(server):
    server.fault = in_turn(({}, 503, {"Retry-After": time.asctime(time.gmtime(time.time() + 200))}))
    with pytest.MonkeyPatch.context() as local:
        local.setenv("TZ", "JST-9")
        time.tzset()
        bl.RemoteModel(server.address)(X)
    time.tzset()
    assert server.pauses == [pytest.approx(200, abs=60)]


def test_the_rate_limit_spaces_requests(server):
    with bl.RemoteModel(server.address, rate=0.01) as model:
        model(X), model(X)
    assert server.pauses == [0, pytest.approx(100, abs=30), pytest.approx(100, abs=30)]


@pytest.mark.parametrize("status", [400, 413])
def test_requests_shrink_to_what_the_service_takes(server, status):
    server.fault = lambda rows: len(rows) > 3 and ({"error": "batch-size must be <= 3"}, status)
    assert torch.equal(bl.RemoteModel(server.address)(X)[:, 0], Y)
    assert server.answered == len(X)


def test_no_other_address_is_contacted(server, monkeypatch):
    with served(labels, Faulty) as other:
        other.requests, other.fault = [], lambda rows: None
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{other.server_port}")
        monkeypatch.setenv("NO_PROXY", "")
        monkeypatch.setenv("no_proxy", "")
        server.fault = in_turn(None, ({}, 307, {"Location": f"{other.address}/infer"}))
        model = bl.RemoteModel(server.address)
        model(X)
        with pytest.raises(bl.InputError, match="redirect"):
            model(X)
    assert not other.requests


def test_the_token_is_sent_and_never_shown(server, monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("BRINKLINE_TOKEN", TOKEN)
    caplog.set_level(logging.DEBUG)
    bl.evaluate(server.address, (X, Y), eps=0.08, queries=20, out=tmp_path / "out")
    server.fault = lambda rows: ({"error": f"\x1b[2J{TOKEN} has expired"}, 401)

    with pytest.raises(bl.InputError, match=r"<token> has expired.*BRINKLINE_TOKEN") as failure:
        bl.evaluate(server.address, (X, Y), eps=0.08)

    assert {headers["Authorization"] for headers, _ in server.requests} == {f"Bearer {TOKEN}"}
    assert "\x1b" not in str(failure.value)
    assert "s3cret" not in caplog.text + str(failure.value)
    assert not any(b"s3cret" in file.read_bytes() for file in tmp_path.rglob("*.*"))


def test_a_token_that_would_leak_is_refused_before_any_request(server, monkeypatch):
    monkeypatch.setenv("BRINKLINE_TOKEN", "s3cret\nline")
    with pytest.raises(bl.InputError, match="no token has"):
        bl.RemoteModel(server.address)(X)
    monkeypatch.setenv("BRINKLINE_TOKEN", TOKEN)
    monkeypatch.setattr("brinkline.inputs.remote.connection._is_local", lambda host: False)
    with pytest.raises(bl.InputError, match="unencrypted"):
        bl.RemoteModel(server.address)(X)
    assert not server.requests


def test_a_bad_address_is_refused_without_being_repeated(server):
    good = server.address
    for address in (good.replace("//", "//me:s3cret@"), f"{good}?key=s3cret", f"{good}/s3cret"):
        with pytest.raises(bl.InputError, match="address") as failure:
            bl.evaluate(address, (X, Y), eps=0.1)
        assert "s3cret" not in str(failure.value)


def crash_after(server, rows):
    server.fault = lambda _: server.answered >= rows and ({"error": "quota"}, 402)
    with pytest.raises(bl.InputError, match="quota"):
        bl.distance(server.address, (X, Y), queries=150)
    paid, server.answered, server.fault = server.answered, 0, lambda rows: None
    return paid


def test_paid_answers_survive_a_crash_and_no_longer(server, tmp_path):
    whole = bl.distance(labels, (X, Y), queries=150)
    paid = crash_after(server, 800)
    assert stored_answers(tmp_path) == paid

    again = bl.distance(server.address, (X, Y), queries=150)

    assert torch.equal(again.adversarial, whole.adversarial)
    assert server.answered < whole.cost.forward_passes - paid + 30
    assert stored_answers(tmp_path) == 0


def test_answers_of_a_replaced_model_are_not_believed(server):
    crash_after(server, 300)
    server.function = lambda rows: (labels(rows) + 1) % 3
    assert bl.distance(server.address, (X, Y), queries=20).median == 0


@pytest.mark.parametrize(
    ("declared", "shape", "sent"),
    [([-1, 6], (1, 2, 3), (6,)), ([1, 2, 3], (1, 2, 3), (2, 3)), ([-1, 1, 2, 3], (3, 1, 2), None)],
)
def test_rows_are_sent_as_the_metadata_asks(server, declared, shape, sent):
    server.inputs = [{"name": "image", "datatype": "FP32", "shape": declared}]
    x = X.view(-1, *shape)
    bl.RemoteModel(server.address)(x)
    received = np.concatenate([rows for _, rows in server.requests])
    assert np.array_equal(received, x.view(-1, *sent) if sent else x.movedim(1, -1))
    assert len(server.requests) == (len(X) if declared[0] == 1 else 1)


def test_a_service_without_batches_gets_one_bare_row_at_a_time(server):
    server.inputs = [{"name": "image", "datatype": "FP32", "shape": [2, 3]}]
    server.function = lambda row: row.reshape(6) @ WEIGHT.T + BIAS

    scores = bl.RemoteModel(server.address)(X.view(-1, 2, 3))

    torch.testing.assert_close(scores.float(), MODEL(X))
    assert {rows.shape for _, rows in server.requests} == {(2, 3)}
    assert {headers["Content-Type"] for headers, _ in server.requests} == {"application/json"}


def test_nan_comes_back_as_null_or_by_name_and_is_never_sent(server):
    reply = b'{"outputs": [{"name": "a", "datatype": "FP32", "shape": [1, 3], "data": %s}]}'
    server.fault = lambda rows: (reply % b"[null, NaN, 1]",)
    assert bl.RemoteModel(server.address)(X[:1]).isnan().tolist() == [[True, True, False]]
    with pytest.raises(bl.InputError, match="NaN"):
        bl.RemoteModel(server.address)(X / 0)


def test_labels_may_be_names(server):
    names = ["ant", "bee", "cat"]
    server.function = lambda rows: np.array(names)[labels(rows)]
    assert torch.equal(bl.RemoteModel(server.address, class_names=names)(X)[:, 0], Y)
    with pytest.raises(bl.InputError, match="class_names="):
        bl.RemoteModel(server.address)(X)


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        (None, "malformed"),
        ([{"name": "a"}, {"name": "b"}], r"\['a', 'b'\]; name one"),
        ([{"name": "a", "datatype": "INT64", "shape": [3], "data": [0, 1, 2]}], "for 8 rows"),
        ([{"name": "a", "datatype": "FP32", "shape": [8], "data": ["x"] * 8}], "convert"),
    ],
)
def test_a_senseless_reply_is_named(server, outputs, cause):
    server.fault = lambda rows: ({"outputs": outputs},)
    with pytest.raises(bl.InputError, match=cause):
        bl.RemoteModel(server.address)(X)
