"""The remote model against a real MLServer. `make test` builds it, and names it in MLSERVER."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
import torch
from models import linear_model, rows_for, true_distance, truly_broken

import brinkline as bl

MODEL = linear_model(features=6, classes=3)
X, Y = rows_for(MODEL, rows=12)


def free_ports(count):
    with ExitStack() as held:
        listeners = [
            held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


@pytest.fixture
def address(tmp_path, monkeypatch):
    if "MLSERVER" not in os.environ:
        pytest.skip("MLSERVER does not name the mlserver program")
    monkeypatch.setenv("BRINKLINE_ANSWERS", str(tmp_path / "answers"))
    ports = dict(zip(("http_port", "grpc_port", "metrics_port"), free_ports(3), strict=True))
    # By default all three listen on every interface; the one `host` binds them all.
    settings = {"host": "127.0.0.1", **ports, "parallel_workers": 0, "debug": False}
    layer = {name: value.tolist() for name, value in MODEL[1].named_parameters()}
    model = {"name": "net", "implementation": "runtime.Linear", "parameters": {"extra": layer}}
    (tmp_path / "settings.json").write_text(json.dumps(settings))
    (tmp_path / "model-settings.json").write_text(json.dumps(model))
    shutil.copy(Path(__file__).parent / "mlserver" / "runtime.py", tmp_path)
    command = [Path(os.environ["MLSERVER"]).absolute(), "start", "."]
    address, log = f"http://127.0.0.1:{ports['http_port']}/v2/models/net", tmp_path / "log"
    with log.open("w") as output:
        # With none of this environment, whose variables could overrule those settings.
        server = subprocess.Popen(command, cwd=tmp_path, env={}, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 180
        while not is_ready(address):
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield address
    finally:
        server.kill()
        server.wait()


def is_ready(address):
    with suppress(httpx.TransportError):
        return httpx.get(f"{address}/ready", trust_env=False, verify=False).is_success
    return False


def test_a_real_server_gives_labels_scores_and_errors(address):
    result = bl.evaluate(address, (X, Y), eps=0.08, queries=200)
    found = bl.distance(f"{address}/infer#decision_function", (X, Y), queries=400)

    assert (result.details["access"], found.details["access"]) == ("labels", "scores")
    assert 0 < result.robust_accuracy < 1
    assert torch.equal(result.broken, truly_broken(MODEL, X, Y, "linf", 0.08))
    assert (found.distance / true_distance(MODEL, X, Y, "l2")).median() < 1.02
    with pytest.raises(bl.InputError, match=r"404.*not found"):
        bl.evaluate(f"{address}-missing", (X, Y), eps=0.08)
