"""Several processes on one run."""

import os
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from models import linear_model, rows_for, truly_broken
from torch.distributed import HashStore

import brinkline as bl
from brinkline.evaluation.preparing import setting
from brinkline.evaluation.running import launching
from brinkline.evaluation.running.team import Plan, Team

MODEL = linear_model()
X, Y = DATA = rows_for(MODEL, rows=40)
OPTIONS = {"eps": 0.04, "prove": False}
TRUTH = truly_broken(MODEL, X, Y, "linf", 0.04)

# Rank 0 waits in its first part until the other rank has finished one.
FACTORY = """
import os, pathlib, time
from models import linear_model
from brinkline.evaluation.preparing import setting
from brinkline.evaluation.running import solving

setting._PART_ROWS = (10, 10)
solve_part = solving._solve_part

def in_turn(*arguments):
    part = solve_part(*arguments)
    pathlib.Path(f"worked-{os.getpid()}").touch()
    while len(list(pathlib.Path().glob("worked-*"))) < 2:
        time.sleep(0.05)
    return part

solving._solve_part = in_turn
build = linear_model
"""


def run_command(launcher, folder, *options):
    (folder / "net.py").write_text(FACTORY)
    np.savez(folder / "data.npz", x=X, y=Y)
    command = "-m brinkline evaluate net.py:build data.npz --eps 0.04 --no-prove --out out"
    paths = [os.path.dirname(__file__), os.environ.get("PYTHONPATH", "")]
    return subprocess.run(
        [sys.executable, *launcher, *command.split(), *options],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=240,
    )


def torchrun_over_loopback(folder):
    """Two ranks as torchrun starts them. Its own store would listen on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    shared = f"MASTER_ADDR='127.0.0.1', MASTER_PORT='{store.port}', WORLD_SIZE='2'"
    (folder / "launch.py").write_text(
        "import os, subprocess, sys\n"
        f"env = dict(os.environ, TORCHELASTIC_USE_AGENT_STORE='True', {shared})\n"
        "ranks = [subprocess.Popen([sys.executable, *sys.argv[1:]],\n"
        "    env=dict(env, RANK=rank, LOCAL_RANK=rank)) for rank in '01']\n"
        "sys.exit(max([abs(rank.wait()) for rank in ranks]))\n"
    )
    return run_command(["launch.py"], folder)


@pytest.mark.parametrize(
    "start",
    [torchrun_over_loopback, lambda folder: run_command([], folder, "--devices", "cpu,cpu")],
    ids=["torchrun", "devices"],
)
def test_two_processes_give_the_result_of_one(start, tmp_path, monkeypatch):
    done = start(tmp_path)

    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Under attack") == 1
    assert len(list(tmp_path.glob("worked-*"))) == 2
    monkeypatch.setattr(setting, "_PART_ROWS", (10, 10))
    alone, together = bl.evaluate(MODEL, DATA, **OPTIONS), bl.load(tmp_path / "out")
    assert torch.equal(together.broken, TRUTH)
    assert torch.equal(together.adversarial, alone.adversarial)


def test_the_leader_does_the_parts_of_a_lost_worker(monkeypatch):
    monkeypatch.setattr(setting, "_PART_ROWS", (10, 10))
    store = HashStore()
    store.add("claimed", 2)
    monkeypatch.setattr(launching, "_start_workers", lambda *_: Team(store))
    threads = threading.active_count()

    result = bl.evaluate(MODEL, DATA, devices="cpu,cpu", **OPTIONS)

    assert result.finished
    assert torch.equal(result.broken, TRUTH)
    assert threading.active_count() == threads


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"devices": []}, "devices is a list"),
        ({"devices": "cpu,abacus"}, "abacus"),
        ({"devices": "cpu,cpu", "queries": 100}, "queries"),
        ({"devices": "cpu,cpu", "model": lambda x: MODEL(x)}, "file.py:factory"),
    ],
)
def test_what_cannot_be_shared_out_is_refused(options, cause):
    with pytest.raises(bl.InputError, match=cause):
        bl.evaluate(**{"model": MODEL, "data": DATA} | OPTIONS | options)


def test_a_worker_stops_at_the_time_limit(monkeypatch):
    monkeypatch.setattr(setting, "_PART_ROWS", (10, 10))
    store = HashStore()
    Team(store).announce(Plan(bl.evaluate(MODEL, DATA, **OPTIONS).details, 4, [0, 1, 2, 3]))
    monkeypatch.setattr(launching, "_join_torchrun", lambda _: Team(store, leads=False))

    with pytest.raises(SystemExit):
        bl.evaluate(MODEL, DATA, devices="torchrun", time_limit=1e-9, **OPTIONS)

    assert store.add("claimed", 0) == 1
