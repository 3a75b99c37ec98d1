"""A service as a function from rows to scores or labels."""

import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from brinkline.core.errors import InputError
from brinkline.inputs.remote.answers import Answer, Answers, agree
from brinkline.inputs.remote.connection import Connection, Limits, Refused
from brinkline.inputs.remote.protocol import Input, read_address, read_answers

_REQUEST_VALUES = 1 << 17  # about 1.4 MB of JSON
_MAY_BE_TOO_LARGE = (400, 413)
_NO_METADATA = (404, 405, 501)
_CHECKED_ROWS = 4


class RemoteModel:
    """`address` is http(s)://HOST/v2/models/NAME, and no other is ever contacted.

    A bearer token is read from the environment variable BRINKLINE_TOKEN. `timeout` (seconds),
    `retries`, `rate` (requests a second) and `answers` default to BRINKLINE_TIMEOUT and so on.
    `answers` is the folder where a run's answers stay until it has finished.
    """

    is_remote = True

    def __init__(
        self,
        address: str,
        *,
        class_names: Sequence[str] | None = None,
        timeout: float | None = None,
        retries: int | None = None,
        backoff: float = 0.25,
        rate: float | None = None,
        answers: str | PathLike[str] | None = None,
        token_over_http: bool = False,
    ) -> None:
        self._address, self._output = read_address(address)
        self.class_names = None if class_names is None else [str(name) for name in class_names]
        self._limits = Limits.read(timeout, retries, backoff, rate)
        identity = repr((str(self._address), self._output, self.class_names))
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()
        self._folder = answers or os.environ.get("BRINKLINE_ANSWERS") or _default_folder()
        self._token_over_http, self._depth = token_over_http, 0
        self._largest_taken, self._most_rows = 0, math.inf

    def __repr__(self) -> str:
        return f"RemoteModel({str(self._address)!r})"

    def __enter__(self) -> Self:
        """One run. If it ends by an error, or `keep_answers` is called, its answers stay."""
        if self._depth == 0:
            with ExitStack() as opened:
                self._connection = Connection(self._address, self._limits, self._token_over_http)
                opened.callback(self._connection.close)
                self._answers = Answers(Path(self._folder, f"{self.fingerprint[:32]}.sqlite"))
                opened.callback(self._answers.close)
                self._opened, self._replays, self._keeps = opened.pop_all(), 0, False
        self._depth += 1
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: Any, trace: TracebackType | None
    ) -> None:
        self._depth -= 1
        if self._depth == 0:
            with self._opened:
                if kind is None and not self._keeps:
                    self._answers.clear()  # the next run may meet a new model at this address

    def keep_answers(self) -> None:
        self._keeps = True

    def __call__(self, x: Any) -> torch.Tensor:
        rows = np.asarray(x.detach().cpu() if isinstance(x, torch.Tensor) else x)
        if not np.isfinite(rows).all():
            raise InputError("the rows hold NaN or infinity, which JSON cannot carry to a service")
        is_in_run = self._depth > 0
        with self:
            rows = self._input.fitted(rows)
            if not is_in_run:  # so it must neither use nor clear what a run left behind
                self.keep_answers()
                return torch.from_numpy(np.concatenate([a for _, a in self._asked(rows)]))
            answers = self._recalled(rows)
            missing = [index for index, answer in enumerate(answers) if answer is None]
            places = iter(missing)
            for asked, given in self._asked(rows[missing]):
                self._answers.add(list(asked), list(given))
                for answer in given:
                    answers[next(places)] = answer
            with self._understanding("replies"):
                return torch.from_numpy(np.stack(answers))  # type: ignore[arg-type]

    @cached_property
    def _input(self) -> Input:
        try:
            metadata = self._connection.request("")
        except Refused as refusal:
            if refusal.status not in _NO_METADATA:
                raise
            metadata = {}  # some gateways pass on nothing but /infer
        with self._understanding("metadata"):
            return Input.declared(metadata)

    def _recalled(self, rows: NDArray[Any]) -> list[Answer | None]:
        """Stored answers. A few are bought again, ever more seldom, in case the model changed."""
        answers = self._answers.recall(list(rows))
        known = [(row, old) for row, old in zip(rows, answers, strict=True) if old is not None]
        self._replays += bool(known)
        if not known or self._replays.bit_count() > 1:
            return answers
        checked, stored = zip(*known[:_CHECKED_ROWS], strict=True)
        fresh = np.concatenate([given for _, given in self._asked(np.stack(checked))])
        if all(map(agree, stored, fresh)) or self._answers.shows_randomness():
            return answers
        self._answers.clear()
        if self._replays > 1:
            raise InputError(
                f"{self._address} no longer answers as it did in an unfinished run. The answers "
                "kept from that run are now dropped: start again, with overwrite= if need be"
            )
        return [None] * len(rows)

    def _asked(self, rows: NDArray[Any]) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Each request's rows and answers. Requests shrink until the service takes them."""
        while len(rows):
            most = 1 if self._input.takes_one_row else max(_REQUEST_VALUES // rows[0].size, 1)
            batch = rows[: int(min(most, self._most_rows))]
            try:
                reply = self._connection.request("/infer", self._input.request(batch, self._output))
            except Refused as refusal:
                is_largest = len(batch) > max(self._largest_taken, 1)
                if refusal.status not in _MAY_BE_TOO_LARGE or not is_largest:
                    raise
                self._most_rows = max(len(batch) // 2, self._largest_taken)
                continue
            self._largest_taken, rows = max(self._largest_taken, len(batch)), rows[len(batch) :]
            with self._understanding("reply"):
                answers = read_answers(reply, len(batch), self._output, self.class_names)
            yield batch, answers

    @contextmanager
    def _understanding(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            cause = str(error) if isinstance(error, ValueError) else f"it is malformed ({error!r})"
            cause = self._connection.harmless(cause)
            raise InputError(f"cannot use the {what} of {self._address}: {cause}") from None


def _default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "brinkline", "answers")
