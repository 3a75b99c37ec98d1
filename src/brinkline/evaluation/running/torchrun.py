"""Join the processes that torchrun started."""

import functools
import os
import time
from typing import TYPE_CHECKING

from torch import distributed

from brinkline.core.errors import InputError
from brinkline.evaluation.running import messages
from brinkline.evaluation.running.team import Team

if TYPE_CHECKING:
    from torch.distributed import Store

_PATIENCE = 30 * 60  # seconds, as for a process group


def join(all_return: bool) -> Team:
    """Every rank must call this. With `all_return`, each of them will get the result."""
    store, rank, size = _connection()
    number = _open_call(store, size - 1) if rank == 0 else _find_call(store)
    own = distributed.PrefixStore(f"call {number}", store)
    return Team(own, leads=rank == 0, readers=(size - 1) * all_return)


def own_gpu(gpus: int) -> str:
    return f"cuda:{int(os.environ.get('LOCAL_RANK', '0')) % gpus}"


@functools.cache
def _connection() -> tuple["Store", int, int]:
    """Beside that of a process group, if the user has one, and under a prefix of its own."""
    try:
        store, rank, size = next(distributed.rendezvous("env://"))
    except ValueError as error:
        raise InputError(f"this process was not started by torchrun: {error}") from error
    return distributed.PrefixStore("brinkline", store), rank, size


def _open_call(store: "Store", workers: int) -> int:
    """A number that no earlier call had, which each worker is told in answer to its ticket.

    The store keeps the keys of earlier calls, and of workers from before a restart. torchrun's
    count of restarts cannot tell those apart: each machine counts only its own failures.
    """
    number, answered = store.add("calls", 1), 0
    give_up = time.monotonic() + _PATIENCE
    while store.add(f"joined {number}", 0) < workers:
        if time.monotonic() > give_up:
            raise InputError("some ranks never made this call; with devices='torchrun' all must")
        tickets = store.add("tickets", 0)
        for ticket in range(answered + 1, tickets + 1):
            store.set(f"ticket {ticket}", str(number))
        answered = tickets
        time.sleep(messages.PAUSE)
    return number


def _find_call(store: "Store") -> int:
    number = int(store.get(messages.first_of(store, f"ticket {store.add('tickets', 1)}")))
    store.add(f"joined {number}", 1)
    return number
