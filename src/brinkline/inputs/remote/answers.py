"""Answers that were paid for, kept on disk so that a run that dies need not buy them again."""

import hashlib
import secrets
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from brinkline.core.errors import InputError

Answer = NDArray[Any]

_SCHEMA = """
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS answers (question BLOB, type TEXT, answer BLOB, run INTEGER);
CREATE INDEX IF NOT EXISTS by_question ON answers (question, run);
"""


class Answers:
    """A run gets each stored answer once, so a random model's repeats stay different draws."""

    def __init__(self, path: Path) -> None:
        self._path, self._run = path, secrets.randbits(62)
        with self._on_disk():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._store = sqlite3.connect(path, timeout=60, check_same_thread=False)
            self._store.executescript(_SCHEMA)

    def recall(self, rows: Sequence[NDArray[Any]]) -> list[Answer | None]:
        found: list[Answer | None] = []
        with self._on_disk(), self._store:
            for row in rows:
                stored = self._store.execute(
                    "SELECT rowid, type, answer FROM answers WHERE question = ? AND run != ? "
                    "ORDER BY rowid LIMIT 1",
                    (_digest(row), self._run),
                ).fetchone()
                if stored is not None:
                    claim = "UPDATE answers SET run = ? WHERE rowid = ?"
                    self._store.execute(claim, (self._run, stored[0]))
                found.append(None if stored is None else np.frombuffer(stored[2], stored[1]))
        return found

    def add(self, rows: Sequence[NDArray[Any]], answers: Sequence[Answer]) -> None:
        entries = (
            (_digest(row), answer.dtype.str, answer.tobytes(), self._run)
            for row, answer in zip(rows, answers, strict=True)
        )
        with self._on_disk(), self._store:
            self._store.executemany("INSERT INTO answers VALUES (?, ?, ?, ?)", entries)

    def shows_randomness(self) -> bool:
        """Whether some question got two different answers."""
        pairs = self._store.execute(
            "SELECT type, MIN(answer), MAX(answer) FROM answers GROUP BY question "
            "HAVING COUNT(DISTINCT answer) > 1"
        )
        return any(not agree(*(np.frombuffer(one, kind) for one in two)) for kind, *two in pairs)

    def clear(self) -> None:
        with self._on_disk(), self._store:
            self._store.execute("DELETE FROM answers")

    def close(self) -> None:
        self._store.close()

    @contextmanager
    def _on_disk(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"the service's answers cannot be kept in {self._path}: {error}. Name another "
                "folder in the environment variable BRINKLINE_ANSWERS"
            ) from error


def agree(first: Answer, second: Answer) -> bool:
    """But for the rounding that differs from batch to batch."""
    if first.shape != second.shape or first.dtype.kind == "i":
        return np.array_equal(first, second)
    noise = 1e-4 * np.abs(np.nan_to_num(first, posinf=0, neginf=0)).max()
    return np.allclose(first, second, rtol=0, atol=noise, equal_nan=True)


def _digest(row: NDArray[Any]) -> bytes:
    return hashlib.sha256(f"{row.dtype}{row.shape}".encode() + row.tobytes()).digest()[:16]
