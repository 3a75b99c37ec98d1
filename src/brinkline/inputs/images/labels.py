"""Which class each image file is of: by its folder, or by a CSV file."""

from collections import defaultdict
from pathlib import PurePosixPath
from typing import Any

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.inputs.class_names import ClassNames, declared_names, folded
from brinkline.inputs.images.files import is_image
from brinkline.inputs.label_cells import HEADINGS, check_one_kind, whole_number
from brinkline.inputs.tables.sheets import Sheet, plain_name


def labels_in_sheet(
    sheet: Sheet, images: list[str], heading: str | None, findings: list[Finding]
) -> dict[str, str]:
    """Each listed image's label, in the sheet's order. `images` are the files that are there."""
    known = _Files(images)
    columns = range(len(sheet.rows[0]))
    file = max(columns, key=lambda c: sum(known.likeness(row[c]) for row in sheet.rows[:200]))
    first = sheet.rows[0][file]
    has_header = not (is_image(first) or known.matches(first))
    headings = [plain_name(cell) if has_header else "" for cell in sheet.rows[0]]
    others = [
        column for column in columns if column != file and (headings[column] or not has_header)
    ]
    wanted = HEADINGS if heading is None else (plain_name(heading),)
    named = [column for name in wanted for column in others if headings[column] == name]
    if not named and (heading is not None or len(others) != 1):
        raise InputError(
            f"{sheet.path} needs a column of file names and one of labels. Head that one "
            f"'label', or name it with label= (--label); the first row is {sheet.rows[0]}"
        )
    label, labels = (named or others)[0], dict[str, str]()
    for line, row in list(zip(sheet.lines, sheet.rows, strict=True))[has_header:]:
        where, found = f"line {line} of {sheet.path}", known.matches(row[file])
        if len(found) != 1:
            problem = f"fits {found[0]} and {found[1]}" if found else "is not an image there"
            raise InputError(f"{where} names {row[file]!r}, which {problem}")
        if not row[label]:
            raise InputError(f"{where} gives no label for {row[file]}")
        if labels.setdefault(found[0], row[label]) != row[label]:
            raise InputError(f"{where} gives {row[file]} a second, different label")
    check_one_kind(list(labels.values()), sheet.path, list(labels).__getitem__)
    message = f"The labels were read from {sheet.path.name}."
    if unlisted := len(images) - len(labels):
        message += f" It does not list {unlisted} of the images, which were left out."
    findings.append(Finding("input", message))
    return labels


class _Files:
    """Finds a file as people list it: with or without its folders, its extension or its case."""

    def __init__(self, images: list[str]) -> None:
        self.exact = set(images)
        self.by_path, self.by_name = (defaultdict[str, list[str]](list) for _ in "12")
        for image in images:
            path = PurePosixPath(folded(image))
            for form in (path, path.with_suffix("")):
                self.by_path[str(form)].append(image)
                self.by_name[form.name].append(image)

    def matches(self, text: str) -> list[str]:
        if text in self.exact:
            return [text]
        parts = PurePosixPath(folded(text.replace("\\", "/"))).parts
        for start in range(len(parts)):
            if found := self.by_path.get("/".join(parts[start:])):
                return found
        return self.by_name.get(parts[-1], []) if parts else []

    def likeness(self, text: str) -> int:
        return 2 * is_image(text) + bool(self.matches(text))


def number_classes(
    labels: list[str], network: Any, outputs: int | None, findings: list[Finding]
) -> tuple[dict[str, int], list[str] | None]:
    """Each distinct label's class index, and the classes' names."""
    names = declared_names(network)
    known = ClassNames(names or (), getattr(network, "class_codes", ()))
    matched = [label for label in labels if known.matches(label)]
    numbers = {label: number for label in labels if (number := whole_number(label)) is not None}
    if len(matched) < len(labels) == len(numbers):
        return numbers, names
    if names and (matched or len(labels) != len(names)):
        try:
            numbered = {label: known.index(label) for label in labels}
        except InputError as error:
            raise InputError(f"the data's classes must be the model's, and {error}") from None
        findings.append(Finding("input", "The classes were matched to the model's by name."))
        return numbered, names
    extra = getattr(network, "reject_class", None) is not None
    if outputs is not None and outputs > 1 and len(labels) != outputs - extra:
        raise InputError(
            f"the data has {len(labels)} classes and the model {outputs - extra}, which it does "
            "not name, so they cannot be matched. Label the images with class indices, or give "
            "the model a list `class_names`"
        )
    order = sorted(labels)
    shown = ", ".join(f"{index} {label}" for index, label in enumerate(order[:4]))
    message = f"The classes were numbered in sorted order, as torchvision does: {shown}"
    findings.append(Finding("input", message + (", ..." if len(order) > 4 else ".")))
    return {label: index for index, label in enumerate(order)}, order
