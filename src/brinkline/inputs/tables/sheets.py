"""A CSV file, as a spreadsheet saves it, to rows of text."""

import csv
import io
import unicodedata
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from brinkline.core.errors import InputError

SUFFIXES = (".csv", ".tsv")
MOST_BYTES = 64 << 20
# Of two that fit equally the first is taken: a decimal comma splits every row evenly too.
_DELIMITERS = "\t;,|"
_SAMPLE_LINES = 200


@dataclass(frozen=True)
class Sheet:
    """Rows of equal length, stripped of spaces. The first is the header, if the file has one."""

    path: Path
    rows: list[list[str]]
    lines: list[int]  # of each row in the file, from 1
    delimiter: str
    titles: int  # rows above the table that were passed over


def read_sheet(path: Path) -> Sheet:
    """Title rows, empty rows and empty columns are left out."""
    text = _read_text(path)
    try:
        delimiter = max(_DELIMITERS, key=lambda delimiter: _evenness(text, delimiter))
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        read = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file: {error}") from error
    read = [(line, row) for line, row in read if any(row)]
    if not read:
        raise InputError(f"{path} is empty")
    titles = _count_titles([row for _, row in read[:_SAMPLE_LINES]])
    lines, rows = (list(each) for each in zip(*read[titles:], strict=True))
    width = len(rows[0])
    for line, row in zip(lines, rows, strict=True):
        if any(row[width:]):
            raise InputError(
                f"line {line} of {path} has {len(row)} cells, and line {lines[0]} has {width}"
            )
        row[width:] = [""] * (width - len(row))
    used = [column for column in range(width) if any(row[column] for row in rows)]
    if len(used) < width:
        rows = [[row[column] for column in used] for row in rows]
    return Sheet(path, rows, lines, delimiter, titles)


def plain_name(name: object) -> str:
    """A name without what spreadsheets and typists change: letter case, spacing, encoding."""
    text = unicodedata.normalize("NFKC", str(name))
    return " ".join(text.replace("_", " ").casefold().split())


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(
                f"{path} is larger than {MOST_BYTES >> 20} MB, the limit for a CSV file; "
                "take fewer rows"
            )
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from error


def _evenness(text: str, delimiter: str) -> int:
    """How many of the first lines `delimiter` splits into the same number of cells."""
    rows = islice(csv.reader(io.StringIO(text), delimiter=delimiter), _SAMPLE_LINES)
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)


def _count_titles(rows: list[list[str]]) -> int:
    """The rows before the first that is as full as most are. An index column has no heading."""
    filled = [sum(map(bool, row)) for row in rows]
    counts = Counter(filled[len(rows) // 2 :])
    usual = max(counts, key=lambda count: (counts[count], count))
    return next(
        place
        for place, (row, count) in enumerate(zip(rows, filled, strict=True))
        if count >= usual or (count == usual - 1 and not row[0] and (count > 1 or len(row) == 2))
    )
