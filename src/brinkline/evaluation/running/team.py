"""Processes that share out the parts of one run, through a key-value store of torch.distributed.

The leader owns the result. Every process claims the next open part when it is free. Once all are
claimed, the leader starts on those that have not come back, so a lost worker costs only time.
"""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any

from brinkline.core.errors import InputError
from brinkline.evaluation.running.parts import Part
from brinkline.evaluation.storing.identity import difference

if TYPE_CHECKING:
    from torch.distributed import Store

_PIECE_BYTES = 4 << 20  # the store refuses values over 8 MiB
_PAUSE = 0.05


@dataclass(frozen=True)
class Plan:
    details: dict[str, Any]
    parts: int
    open_parts: list[int]


@dataclass(frozen=True)
class Team:
    store: "Store | None" = None  # None for a process on its own
    leads: bool = True

    def announce(self, plan: Plan) -> None:
        if self.store is not None:
            self._put("plan", json.dumps(vars(plan)).encode())

    def await_plan(self, details: dict[str, Any]) -> Plan:
        assert self.store is not None
        while not self.store.check(["plan"]):
            threading.Event().wait(_PAUSE)
        plan = Plan(**json.loads(self._get("plan")))
        if cause := difference(plan.details, details):
            raise InputError(f"this worker's run differs from the first one's in {cause}")
        return plan

    def claims(self, plan: Plan) -> Iterator[int]:
        store = self.store
        turns = count() if store is None else (store.add("claimed", 1) - 1 for _ in count())
        for turn in turns:
            if turn >= len(plan.open_parts):
                return
            yield plan.open_parts[turn]

    def send(self, index: int, part: Part) -> None:
        self._put(f"part {index}", part.to_bytes())

    @contextmanager
    def receiving(self, plan: Plan, take: Callable[[int, Part], None]) -> Iterator[None]:
        """Hands the workers' parts to `take` as they come, from a thread of its own."""
        if self.store is None:
            yield
            return
        team, stop = Team(self.store.clone()), threading.Event()
        failures: list[Exception] = []

        def receive() -> None:
            try:
                for turn in count():
                    while not team._has(f"sent {turn}"):
                        if stop.wait(_PAUSE):
                            return
                    key = team._read(f"sent {turn}").decode()
                    if key != "plan":
                        take(int(key.split()[1]), Part.from_bytes(team._get(key, remove=True)))
            except Exception as error:
                failures.append(error)

        thread = threading.Thread(target=receive, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            with suppress(RuntimeError):
                self.store.add("claimed", plan.parts)
        if failures:
            raise failures[0]

    def _has(self, key: str) -> bool:
        return self.store is not None and self.store.check([key])

    def _read(self, key: str) -> bytes:
        assert self.store is not None
        return self.store.get(key)

    def _put(self, key: str, content: bytes) -> None:
        assert self.store is not None
        starts = range(0, len(content), _PIECE_BYTES)
        for piece, start in enumerate(starts):
            self.store.set(f"{key}/{piece}", content[start : start + _PIECE_BYTES])  # type: ignore[arg-type]
        self.store.set(key, str(len(starts)))
        self.store.set(f"sent {self.store.add('sent', 1) - 1}", key)

    def _get(self, key: str, remove: bool = False) -> bytes:
        assert self.store is not None
        names = [f"{key}/{piece}" for piece in range(int(self._read(key)))]
        content = b"".join(map(self._read, names))
        for name in names if remove else ():
            self.store.delete_key(name)
        return content
