"""Processes that share out the parts of one run, through a key-value store of torch.distributed.

The leader owns the result. Every process claims the next open part when it is free. Once all are
claimed, the leader starts on those that have not come back, so a lost worker costs only time.
A process group could not do that: each of its operations needs every process alive.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any

from brinkline.core.errors import InputError
from brinkline.evaluation.running import messages
from brinkline.evaluation.running.parts import Part
from brinkline.evaluation.storing.identity import difference

if TYPE_CHECKING:
    from torch.distributed import Store


class Dismissed(BaseException):
    """A worker's share of a call is over. Only the leader goes on to build the result."""


@dataclass(frozen=True)
class Plan:
    details: dict[str, Any]
    parts: int
    open_parts: list[int]


@dataclass(frozen=True)
class Team:
    store: "Store | None" = None  # None for a process on its own. Its keys are of one call only
    leads: bool = True
    readers: int = 0  # the workers that return the result too. If none do, they exit
    has_budget: bool = False  # the user limited the queries

    def claims(self, plan: Plan) -> Iterator[int]:
        store = self.store
        turns = count() if store is None else (store.add("claimed", 1) - 1 for _ in count())
        for turn in turns:
            if turn >= len(plan.open_parts):
                return
            yield plan.open_parts[turn]

    @contextmanager
    def taking_part(self) -> Iterator[None]:
        """Around a process's whole call, so that no other waits for it once it has ended."""
        try:
            yield
        except BaseException as error:
            with suppress(RuntimeError):  # the store's own failure may be the error
                self._leave("failed", ascii(error))
            raise
        self._leave("done", "yes")

    def _leave(self, ending: str, cause: str) -> None:
        if self.store is None:
            return
        if self.leads:
            self.store.set(ending, cause)
        elif self.store.add("left", 1) == self.readers:
            self.store.set("all have left", "yes")

    # The leader's side

    @contextmanager
    def receiving(self, plan: Plan, take: Callable[[int, Part], None]) -> Iterator[None]:
        """Sets the workers going, and hands their parts to `take` from a thread of its own."""
        if self.store is None:
            yield
            return
        taken: list[bytes] = []

        def receive(store: "Store") -> None:
            for index in store.get("sent").split()[1 + len(taken) :]:
                key = f"part {int(index)}"
                take(int(index), Part.from_bytes(messages.get(store, key)))
                messages.remove(store, key)
                taken.append(index)

        self.store.set("sent", "parts")
        messages.put(self.store, "plan", json.dumps(vars(plan)).encode())
        with messages.polling(self.store, receive):
            yield
        self.store.set("enough", "yes")

    def share(self, result: bytes) -> None:
        """Waits until it is read, since the store may live in this process."""
        assert self.store is not None
        messages.put(self.store, "result", result)
        messages.first_of(self.store, "all have left")
        messages.remove(self.store, "result")

    # A worker's side

    def await_plan(self) -> Plan | None:
        """None if the leader ended without one."""
        assert self.store is not None
        if messages.first_of(self.store, "plan", "result", "done", "failed") != "plan":
            return None
        return Plan(**json.loads(messages.get(self.store, "plan")))

    def work(
        self,
        details: dict[str, Any],
        solve_part: Callable[[int, int], Part],
        cut_short: Callable[[], None],
    ) -> None:
        """`solve_part` takes an index and the number of parts. `cut_short` ends it early."""
        assert self.store is not None
        if (plan := self.await_plan()) is None:
            return
        if cause := difference(plan.details, details):
            raise InputError(f"this worker's run differs from the first one's in {cause}")

        def watch(store: "Store") -> None:
            if store.check(["enough"]) or store.check(["failed"]):
                cut_short()

        with messages.polling(self.store, watch):
            for index in self.claims(plan):
                part = solve_part(index, plan.parts)
                if not part.finished:
                    return
                messages.put(self.store, f"part {index}", part.to_bytes())
                self.store.append("sent", f" {index}")  # type: ignore[attr-defined]

    def await_result(self) -> bytes:
        """A worker stays to the end: torchrun gives up on a machine that outlasts the others."""
        assert self.store is not None
        ending = messages.first_of(self.store, "result", "done", "failed")
        if not self.readers:
            raise SystemExit(0)
        if ending == "failed":
            raise InputError(f"the first process failed: {self.store.get(ending).decode()}")
        return messages.get(self.store, "result")
