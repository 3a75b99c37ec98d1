"""Start the processes of a team, or join those that torchrun started."""

import multiprocessing
import os
import pickle
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import distributed

from brinkline.core.errors import InputError
from brinkline.evaluation.running.team import Team
from brinkline.inputs.arguments import read_device

TORCHRUN = "torchrun"  # as `devices`: this process is one of several that run the same command
_LOOPBACK = "127.0.0.1"
_MOST_DEVICES = 256
_joined: ContextVar[Team] = ContextVar("team")


@contextmanager
def launched_team(
    call: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any], devices: Any
) -> Iterator[Team]:
    """Sets this process's own device in `options`. The other processes make the same call."""
    if devices is None:
        yield _joined.get(Team())
        return
    if options.get("queries") is not None:
        raise InputError("a budget of queries cannot be shared among processes; use one device")
    with ExitStack() as running:
        if isinstance(devices, str) and devices == TORCHRUN:
            team = _join_torchrun(options)
        else:
            team = _start_workers(call, arguments, options, _read_devices(devices), running)
        # The store goes away with the leader, who may finish without a worker's last part.
        with suppress(*(() if team.leads else (distributed.DistError,))):
            yield team
        if not team.leads:
            raise SystemExit(0)


def _read_devices(devices: Any) -> list[str]:
    names = devices.replace(",", " ").split() if isinstance(devices, str) else devices
    if not isinstance(names, list | tuple) or not 0 < len(names) <= _MOST_DEVICES:
        raise InputError(f"devices is a list such as 0,1 (GPUs) or cpu,cpu, not {devices!r}")
    names = [f"cuda:{name}" if str(name).isdigit() else str(name).lower() for name in names]
    return [str(read_device(name)) for name in names]


def _join_torchrun(options: dict[str, Any]) -> Team:
    store, rank, _ = next(distributed.rendezvous("env://"))
    if options.get("device") in (None, "cuda") and torch.cuda.is_available():
        options["device"] = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    # The store outlives a restart of the workers.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return Team(distributed.PrefixStore(f"brinkline {attempt}", store), leads=rank == 0)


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
        worker = context.Process(target=_serve, args=(inbox, device, threads, port), daemon=True)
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
    _joined.set(Team(distributed.TCPStore(_LOOPBACK, port), leads=False))
    # The leader meets the same bad input, and reports it.
    with suppress(InputError, distributed.DistError):
        call(*arguments, **options | {"device": device})


def _end_with_leader() -> None:
    leader = multiprocessing.parent_process()
    assert leader is not None
    leader.join()
    os._exit(1)
