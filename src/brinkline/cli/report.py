"""brinkline report"""

import sys
from contextlib import redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import brinkline as bl
from brinkline.cli.options import GATE, OUTPUT, takes
from brinkline.cli.running import conclude, print_summary
from brinkline.cli.streams import escape_unprintable
from brinkline.core.errors import InputError


class Export(StrEnum):
    CSV = "csv"
    MARKDOWN = "markdown"
    LATEX = "latex"


_FORMAT_HELP = "Print the result in this format, and write nothing."


@takes(GATE | {"json": OUTPUT["json"]})
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder with result.json.")],
    export: Annotated[Export | None, typer.Option("--format", help=_FORMAT_HELP)] = None,
    **shared: Any,
) -> None:
    """Rebuild the report.html of a stored result, or export it."""
    from brinkline.evaluation.storing.storage import write_page
    from brinkline.report.exports import FORMATS

    json = shared.get("json", False)
    if json and export:
        raise InputError("--json and --format would share standard output; give one of them")
    folder = folder.parent if folder.name in ("result.json", "report.html") else folder
    result = bl.load(folder)
    if export is not None:
        escape_unprintable("utf-8")
        print(FORMATS[export](result), end="")
    else:
        write_page(folder.expanduser(), result.to_html())
        with redirect_stdout(sys.stderr if json else sys.stdout):
            print_summary(result, folder)
    conclude(result, json, shared.get("fail_under"))
