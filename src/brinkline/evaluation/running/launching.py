"""Start the processes of a team, or join those that torchrun started."""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import distributed

from brinkline.core.errors import InputError
from brinkline.evaluation.running import torchrun
from brinkline.evaluation.running.team import Team
from brinkline.inputs.arguments import read_device

# As `devices`: every rank makes this call. Each returns the result; or, for a command, the first
# does, and the others exit.
TORCHRUN, TORCHRUN_COMMAND = "torchrun", "torchrun command"
_LOOPBACK = "127.0.0.1"
_MOST_DEVICES = 256


@contextmanager
def launched_team(
    call: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any], devices: Any
) -> Iterator[Team]:
    """Sets this process's own device in `options`. The other processes make the same call."""
    if devices is None:
        yield Team()
        return
    with ExitStack() as running:
        if isinstance(devices, Team):
            team = devices
        elif isinstance(devices, str) and devices in (TORCHRUN, TORCHRUN_COMMAND):
            team = torchrun.join(all_return=devices == TORCHRUN)
            if str(options.get("device")) == "cuda" and torch.cuda.is_available():
                options["device"] = torchrun.own_gpu(torch.cuda.device_count())
        else:
            team = _start_workers(call, arguments, options, _read_devices(devices), running)
        if (device := read_device(options.get("device"))) is not None and device.type == "cuda":
            running.enter_context(torch.cuda.device(device))  # for a model that just says "cuda"
        try:
            yield replace(team, has_budget=options.get("queries") is not None)
        except distributed.DistError:
            if team.leads or team.readers:
                raise
            raise SystemExit(0) from None  # the store went away with the leader


def _read_devices(devices: Any) -> list[str]:
    names = devices.replace(",", " ").split() if isinstance(devices, str) else devices
    if not isinstance(names, list | tuple) or not 0 < len(names) <= _MOST_DEVICES:
        raise InputError(f"devices is a list such as 0,1 (GPUs) or cpu,cpu, not {devices!r}")
    names = [f"cuda:{name}" if str(name).isdigit() else str(name).lower() for name in names]
    return [str(read_device(name)) for name in names]


def _start_workers(
    call: Callable[..., Any],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    devices: list[str],
    running: ExitStack,
) -> Team:
    options["device"] = devices[0]
    if len(devices) == 1:
        return Team()
    shared = {name: value for name, value in options.items() if name not in ("run", "progress")}
    try:
        job = pickle.dumps((call, arguments, shared))
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        raise InputError(
            f"the model and data cannot be sent to other processes ({error}); give the model as "
            "'file.py:factory'"
        ) from error
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = distributed.TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    threads = max(1, torch.get_num_threads() // len(devices))
    running.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(threads)
    context = multiprocessing.get_context("spawn")
    for device in devices[1:]:
        inbox, outbox = context.Pipe(duplex=False)
        # Not a daemon, which may start no processes of its own, as a DataLoader does.
        worker = context.Process(target=_serve, args=(inbox, device, threads, port))
        worker.start()
        inbox.close()
        running.callback(worker.join)
        running.callback(worker.kill)
        # A worker reads its job only after importing torch, and the leader need not wait for that.
        threading.Thread(target=_send, args=(outbox, job), daemon=True).start()
    return Team(store)


def _send(outbox: Any, job: bytes) -> None:
    with outbox, suppress(OSError):
        outbox.send_bytes(job)


def _serve(inbox: Any, device: str, threads: int, port: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the leader answers Ctrl-C
    threading.Thread(target=_end_with_leader, daemon=True).start()
    torch.set_num_threads(threads)
    call, arguments, options = pickle.loads(inbox.recv_bytes())
    team = Team(distributed.TCPStore(_LOOPBACK, port), leads=False)
    try:
        call(*arguments, **options | {"device": device, "devices": team})
    except InputError as error:
        if team.await_plan():  # or else the leader has met the same bad input, and reports it
            print(f"The worker on {device} takes no part: {error}", file=sys.stderr)


def _end_with_leader() -> None:
    leader = multiprocessing.parent_process()
    assert leader is not None
    leader.join()
    os._exit(1)
