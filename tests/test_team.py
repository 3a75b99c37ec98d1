"""Several processes on one run."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import ranks
import torch
from models import Wrapped, truly_broken
from PIL import Image
from ranks import CALLS, DATA, MODEL
from torch.distributed import HashStore, PrefixStore, TCPStore

import brinkline as bl
from brinkline.evaluation.preparing import setting
from brinkline.evaluation.running import messages, torchrun
from brinkline.evaluation.running.team import Plan, Team

# torch looks up a name for the store's address, only to log it. This keeps that from a name server.
os.environ["RES_OPTIONS"] = "attempts:0"

X, Y = DATA
OPTIONS = {"eps": 0.04, "prove": False}
TRUTH = truly_broken(MODEL, X, Y, "linf", 0.04)


@pytest.fixture(autouse=True)
def _parts_of_ten_rows(monkeypatch):
    monkeypatch.setattr(setting, "_PART_ROWS", ranks.PART_ROWS)


def start(folder, *words, factory="build", options="", **variables):
    paths = [os.path.dirname(__file__), os.environ.get("PYTHONPATH", "")]
    command = f"data.npz --eps 0.04 --no-prove --out out {options}"
    line = ["-m", "brinkline", "evaluate", f"{ranks.__file__}:{factory}", *command.split()]
    variables |= {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(
        [sys.executable, *words, *line], cwd=folder, env=os.environ | variables, **pipes
    )


def output_of(*processes, status=0):
    """The pipes close only when every worker has ended too."""
    try:
        output = "".join(process.communicate(timeout=240)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert {process.returncode for process in processes} == {status}, output
    return output


def assert_same(together, alone):
    torch.testing.assert_close(together.arrays(), alone.arrays(), atol=0, rtol=0, equal_nan=True)
    assert dict(together.images) == dict(alone.images)


def agent_store():
    """As torchrun's agent keeps one for its ranks, though its own listens on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    port, descriptor = listener.getsockname()[1], listener.detach()
    return TCPStore("127.0.0.1", port, None, True, master_listen_fd=descriptor)


def test_a_script_with_a_gloo_group_and_then_the_command_under_torchrun(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=X, y=Y)
    Path("photos").mkdir()
    for row, values in enumerate((X[:20, :12] * 255).byte().view(-1, 2, 2, 3)):
        Image.fromarray(values.numpy()).save(f"photos/{row}.png")
    store = agent_store()
    agent = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    agent["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    agent["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # loopback

    # Each machine counts only its own restarts.
    own = ({"RANK": rank, "TORCHELASTIC_RESTART_COUNT": rank} for rank in "01")
    output = output_of(*(start(tmp_path, ranks.__file__, **agent, **one) for one in own))

    assert [len(bl.load(f"alone-{rank}")) for rank in "01"] == [5, 6]
    assert all("cannot write" in Path(f"folder-{rank}.txt").read_text() for rank in "01")
    assert "differs from the first one's in seed" in Path("worker-1.txt").read_text()
    for name, call in CALLS.items():
        alone = call()
        for rank in "01":
            assert_same(bl.load(f"{name}-{rank}"), alone)
    assert len(bl.load("photos-1").images) > 10
    assert output.count("Under attack") == 1
    assert_same(bl.load("out"), bl.evaluate(MODEL, DATA, **OPTIONS))


def test_two_devices_give_the_result_of_one(tmp_path):
    np.savez(tmp_path / "data.npz", x=X, y=Y)

    output = output_of(start(tmp_path, options="--devices cpu,cpu"))

    assert output.count("Under attack") == 1
    assert torch.equal(bl.load(tmp_path / "out").broken, TRUTH)
    assert_same(bl.load(tmp_path / "out"), bl.evaluate(MODEL, DATA, **OPTIONS))


def test_a_killed_leader_takes_its_workers_along_and_the_run_resumes(tmp_path):
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    killed = start(tmp_path, factory="killed_halfway", options="--devices cpu,cpu")
    output_of(killed, status=-signal.SIGKILL)

    resumed = bl.evaluate(MODEL, DATA, out=tmp_path / "out", **OPTIONS)

    assert "20 rows were kept" in str(resumed.findings)
    assert_same(resumed, bl.evaluate(MODEL, DATA, **OPTIONS))


def test_the_leader_does_the_parts_of_a_lost_worker():
    store = HashStore()
    store.add("claimed", 2)
    threads = threading.active_count()

    result = bl.evaluate(MODEL, DATA, devices=Team(store), **OPTIONS)

    assert result.finished
    assert torch.equal(result.broken, TRUTH)
    assert threading.active_count() == threads


def test_a_restart_gets_keys_of_its_own(monkeypatch):
    store, rank = HashStore(), threading.local()
    monkeypatch.setattr(torchrun, "_connection", lambda: (store, rank.number, 3))

    def join(number):
        rank.number = number
        return torchrun.join(all_return=False).store.add("claimed", 1)

    with ThreadPoolExecutor(3) as processes:
        for _ in range(2):
            assert sorted(processes.map(join, (2, 1, 0))) == [1, 2, 3]
            store.add("tickets", 1)  # of a worker that was killed while it waited


def test_a_worker_stops_midway_when_the_leader_has_enough():
    store, details = HashStore(), bl.evaluate(Wrapped(MODEL), DATA, **OPTIONS).details
    leader = Team(store)
    with leader.receiving(Plan(details, 4, [0, 1, 2, 3]), take=None):
        pass

    def slowly(x):
        time.sleep(10 * messages.PAUSE * store.add("claimed", 0))
        return x

    with leader.taking_part():
        pass
    with pytest.raises(SystemExit):
        bl.evaluate(Wrapped(MODEL, slowly), DATA, devices=Team(store, leads=False), **OPTIONS)

    assert store.add("claimed", 0) == 1


def test_a_message_may_be_larger_than_the_store_allows():
    store, content = PrefixStore("call", agent_store()), os.urandom(9 << 20)

    messages.put(store, "part", content)

    assert messages.get(store, "part") == content


@pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's list of sockets")
def test_the_store_of_devices_listens_on_loopback_alone(monkeypatch):
    stores, listening = [], set()

    def serve(*given, **named):
        stores.append(TCPStore(*given, **named))
        return stores[0]

    monkeypatch.setattr(torch.distributed, "TCPStore", serve)

    def look(*_):
        for table in Path("/proc/net").glob("tcp*"):
            for _, own, _, state, *_ in map(str.split, table.read_text().splitlines()):
                if state == "0A" and own.endswith(f":{stores[0].port:04X}"):
                    listening.add(own.partition(":")[0])

    bl.evaluate(MODEL, DATA, devices="cpu,cpu", progress=look, **OPTIONS)

    assert listening == {"0100007F"}


def scores(x):
    return MODEL(x)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"devices": []}, "devices is a list"),
        ({"devices": "cpu,abacus"}, "abacus"),
        ({"devices": "torchrun"}, "not started by torchrun"),
        ({"devices": Team(HashStore()), "model": scores, "queries": 100}, "queries"),
        ({"devices": "cpu,cpu", "model": lambda x: MODEL(x)}, "file.py:factory"),
    ],
)
def test_what_cannot_be_shared_out_is_refused(options, cause):
    with pytest.raises(bl.InputError, match=cause):
        bl.evaluate(**{"model": MODEL, "data": DATA} | OPTIONS | options)
