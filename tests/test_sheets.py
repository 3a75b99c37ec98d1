"""CSV files as spreadsheets save them."""

import pytest

from brinkline import InputError
from brinkline.inputs.tables import sheets

ROWS = [["file", "label"], ["a.jpg", "cat"], ["b.jpg", "dog, small"]]


@pytest.mark.parametrize(
    "text",
    [
        'file,label\na.jpg,cat\nb.jpg,"dog, small"\n',
        "\ufefffile;label\r\na.jpg;cat\r\nb.jpg;dog, small",
        "sep=;\nfile;label\na.jpg;cat\nb.jpg;dog, small",
        "Pets\t\n\t\nfile\tlabel\n\na.jpg\tcat\n\t\nb.jpg\tdog, small\n\t\n",
        ',Pets,,\n,file, label,\n,a.jpg , cat,\n,b.jpg, "dog, small",\n',
    ],
)
def test_every_spelling_gives_the_same_rows(tmp_path, text):
    path = tmp_path / "labels.csv"
    path.write_bytes(text.encode())
    assert sheets.read_sheet(path).rows == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n,,\n", "is empty"),
        (b"a,b\n1,2\n1,2,3\n1,2\n1,2\n", "line 3 .* has 3 cells"),
        ("größe,b\n1,2\n".encode("cp1252"), "CSV UTF-8"),
        (b"1,2\n" * 100, "the limit"),
    ],
)
def test_what_cannot_be_read_is_refused(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(sheets, "MOST_BYTES", 100)
    path = tmp_path / "table.csv"
    path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        sheets.read_sheet(path)
