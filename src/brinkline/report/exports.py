"""A result as CSV, Markdown and LaTeX. In each, users' text stays text."""

import csv
import io
import math
import re

from torch import Tensor

from brinkline.evaluation.results import Radii, Stored
from brinkline.report import verdict, words
from brinkline.report.outcomes import outcomes, tallies

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
# Spreadsheets split at these too, depending on the country, and inside quotes if they do.
_CELL_BREAK = re.compile(r"(?<=[;\t\r\n])(?=[\s\"]*[=+\-@])")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_MARKDOWN = re.compile(r"[\\`*_\[\]|~$#!@]|:(?=//)|(?<=www)\.")
_LATEX = str.maketrans(
    {
        **{mark: f"\\{mark}" for mark in "&%$#_{}"},
        **{mark: f"{{{mark}}}" for mark in "[]*`"},  # these have a meaning after \\ or !
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def as_csv(result: Stored) -> str:
    """A line for each row of the data."""
    fates = [""] * len(result)
    for outcome in outcomes(result):
        for row in outcome.rows.nonzero()[:, 0].tolist():
            fates[row] = outcome.name.lower()
    names = result.details.get("row_names")
    columns = {
        "row": range(len(result)),
        "name": names and [_inert(str(name)) for name in names],
        "label": _classes(result, result.labels),
        "target": _classes(result, getattr(result, "targets", None)),
        "clean_answer": _classes(result, result.clean_answer),
        "answer": _classes(result, result.answer),
        "outcome": fates,
        "distance": [size if math.isfinite(size) else "" for size in result.distance.tolist()],
        "certified_radius": result.radius.tolist() if isinstance(result, Radii) else None,
    }
    held = {name: column for name, column in columns.items() if column}
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([held.keys(), *zip(*held.values(), strict=True)])
    return text.getvalue()


def as_markdown(result: Stored) -> str:
    """The verdict, the figures, the findings and the results for each class."""
    figures = [[one.name, one.value, one.note] for one in verdict.figures(result)]
    findings = [
        f"- {'**Warning:** ' * finding.casts_doubt}{_markdown(finding.message)}"
        for finding in result.findings
    ]
    header, *lines = _by_class(result)
    blocks = [
        f"**{_markdown(verdict.verdict(result))}**",
        _markdown(verdict.scope(result)),
        _markdown_table(["Figure", "Value", "Meaning"], ["---", "--:", "---"], figures),
        "\n".join(findings),
        _markdown_table(header, ["---"] + ["--:"] * (len(header) - 1), lines),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def as_latex(result: Stored) -> str:
    """The results for each class, as a booktabs table whose caption is the verdict."""
    table = _by_class(result)
    header, *classes, total = (" & ".join(map(_latex, line)) + r" \\" for line in table)
    caption = _latex(f"{verdict.verdict(result)} {verdict.scope(result)}")
    lines = [
        r"% Needs \usepackage{booktabs}",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{caption}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}",
        *[r"\toprule", header, r"\midrule", *classes, r"\midrule", total, r"\bottomrule"],
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


FORMATS = {"csv": as_csv, "markdown": as_markdown, "latex": as_latex}


def _by_class(result: Stored) -> list[list[str]]:
    found = outcomes(result)
    counts = [(one.name, [one.rows, *one.counts]) for one in tallies(result, found)]
    counts.append(("All", [len(result), *(one.count for one in found)]))
    header = ["Class", "Rows", *(one.name for one in found)]
    return [header, *([name, *map("{:,}".format, line)] for name, line in counts)]


def _classes(result: Stored, indices: Tensor | None) -> list[str] | None:
    if indices is None:
        return None
    names = {index: _inert(words.class_name(result, index)) for index in indices.unique().tolist()}
    return [names[index] for index in indices.tolist()]


def _inert(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from reading a cell as a formula."""
    if _NUMBER.fullmatch(text):
        return text
    text = _CELL_BREAK.sub("'", text.replace("\r", "\n"))
    return f"'{text}" if _FORMULA.match(text) else text


def _markdown(text: str) -> str:
    plain = _MARKDOWN.sub(r"\\\g<0>", words.one_line(text))
    return plain.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _markdown_table(header: list[str], rule: list[str], lines: list[list[str]]) -> str:
    cells = [header, rule, *([_markdown(cell) for cell in line] for line in lines)]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", words.one_line(text).translate(_LATEX))
