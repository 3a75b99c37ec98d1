"""The page, the notebook view and the exports."""

import base64
import csv
import io
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from browser import CHROMIUM, laid_out
from markdown_it import MarkdownIt
from models import linear_model, rows_for, truly_broken
from PIL import Image

import brinkline as bl
from brinkline.report.chart import chart
from brinkline.report.columns import changed_columns
from brinkline.report.examples import examples
from brinkline.report.outcomes import outcomes, tallies
from brinkline.report.summary import summary
from brinkline.report.verdict import verdict
from brinkline.report.words import percent

EPS = 0.02
MODEL = linear_model(3 * 6 * 8)
X, Y = rows_for(MODEL, shape=(3, 6, 8))
Y[:2] = (Y[:2] + 1) % 5
TRUTH = truly_broken(MODEL, X, Y, "linf", EPS)
NAMES = ["<script>alert(1)</script>", "=1+1", "_%&|", "[a](b) *c* `d` $e$\\", "W" * 70]


def described(result, **details):
    return replace(result, details=result.details | details)


@pytest.fixture(scope="module")
def plain():
    return described(bl.evaluate(MODEL, (X, Y), eps=EPS, prove=False), class_names=NAMES)


@pytest.fixture(scope="module")
def bracket(plain):
    return replace(plain, proved=~plain.broken & (torch.arange(60) % 2 == 0))


@pytest.fixture(scope="module")
def table():
    """The first column is the only one that may move, and it moves by 0.25."""
    model = linear_model(5)
    x, y = rows_for(model, low=0.3, high=0.7)
    found = bl.attack(model, (x, y), "fgsm", eps=[0.25, 0, 0, 0, 0])
    return described(found, feature_names=NAMES, class_names=NAMES)


@pytest.fixture(scope="module")
def every_kind(bracket, table):
    doubt = bl.Finding("masked-gradient", '<img src=x onerror="alert(1)">', casts_doubt=True)
    return [
        described(bracket, command=f"brinkline evaluate '{NAMES[0]}' {'long/' * 40}"),
        replace(bracket, findings=[doubt], attacked=torch.arange(60) < 30),
        table,
        bl.distance(MODEL, (X, Y), effort="quick", limit=8),
        bl.attack(MODEL, (X[5:6], Y[5:6]), "fgsm", eps=0.3),
        bl.risk(MODEL, (X, Y), eps=EPS, effort="quick", limit=12),
    ]


def test_broken_not_broken_and_proved_are_kept_apart(bracket):
    found = outcomes(bracket)
    broken, proved = int(TRUTH.sum()), int(bracket.proved.sum())

    assert {one.name: one.count for one in found} == {
        "Wrong when clean": 2,
        "Broken": broken - 2,
        "Not broken": 60 - broken - proved,
        "Proved": proved,
    }
    assert [one.counts[0] + one.counts[1] for one in tallies(bracket, found)] == [
        int(TRUTH[index == Y].sum()) for index in range(5)
    ]


def test_every_row_has_one_outcome_and_every_kind_every_format(every_kind):
    for result in every_kind:
        assert sum(one.rows.int() for one in outcomes(result)).eq(1).all()
        assert len(list(csv.reader(io.StringIO(result.to_csv())))) == len(result) + 1
        assert "| All |" in result.to_markdown()
        assert "All &" in result.to_latex()


def test_the_verdict_claims_no_more_than_is_known(plain, bracket, every_kind):
    upper, lower = f"{(~TRUTH).double().mean():.1%}", f"{bracket.proved.double().mean():.1%}"

    assert f"at most {upper} of 60 rows" in verdict(plain)
    assert f"between {lower} and {upper}" in verdict(bracket)
    assert f"exactly {upper}" in verdict(replace(plain, proved=~plain.broken))
    targeted = described(plain, threat=plain.details["threat"] | {"targeted": True})
    assert "stays right" not in verdict(targeted)
    assert verdict(every_kind[1]).startswith("This run is unfinished")
    assert verdict(replace(every_kind[1], attacked=None)).startswith("This figure cannot be")
    assert f"between {bracket.proved.double().mean():.2%} and" in summary(bracket)


def test_rounding_never_claims_all_or_none():
    shares = (0, 0.00004, 0.5, 0.99996, 1)
    assert list(map(percent, shares)) == ["0.0%", "0.004%", "50.0%", "99.996%", "100.0%"]


def test_the_chart_ends_at_the_figures(bracket):
    standing, proved = chart(bracket).lines
    tops = [100 * (1 - share) for share in (58 / 60, bracket.robust_accuracy)]

    assert standing.dots[0] == pytest.approx([0, tops[0]], abs=0.01)
    assert standing.dots[-1] == pytest.approx([100, tops[1]], abs=0.01)
    assert proved.path.endswith(f"L100.0 {round(100 * (1 - bracket.certified_accuracy), 2)}")


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_pictures_are_of_the_right_row_and_carry_the_models_answers(plain, channels_last):
    result = plain
    if channels_last:
        moved = {n: getattr(plain, n).movedim(1, 3) for n in ("adversarial", "shown_clean")}
        result = replace(plain, **moved)
    for shown in examples(result, 3):
        row = int(shown.name.split()[1])
        for picture, x, answer in (
            (shown.original, X[row], shown.before),
            (shown.example, plain.adversarial[row], shown.after),
        ):
            image = Image.open(io.BytesIO(base64.b64decode(picture.address.split(",")[1])))
            assert np.abs(np.asarray(image) / 255 - x.movedim(0, 2).numpy()).max() < 0.501 / 255
            assert answer == NAMES[MODEL(x[None]).argmax()]
    assert shown.before != shown.after


def test_a_tables_changes_are_by_column(table):
    (column,) = changed_columns(table)
    (cell,) = examples(table, 1)[0].cells

    assert (column.name, column.share, column.typical) == (NAMES[0], 1, "0.25")
    assert abs(float(cell.after) - float(cell.before)) == pytest.approx(0.25, abs=1e-5)
    assert f"Columns changed {NAMES[0]}: in 100% of the examples" in summary(table)


@pytest.mark.skipif(CHROMIUM is None, reason="needs chromium")
def test_in_a_browser_every_page_fits_and_names_stay_text(every_kind, tmp_path):
    pages = [(one.to_html(), width) for one in every_kind for width in (1280, 340)]
    seen = laid_out([*pages, (every_kind[0]._repr_html_(), 800)], tmp_path)

    for page in seen:
        assert (page["overflow"], page["scripts"], page["requests"]) == (0, 0, 0), page["text"]
        assert set(page["pictures"]) <= {8}
        assert all(width > 150 for width in page["lines"])
    for result, page in zip(every_kind, seen[::2], strict=False):
        assert verdict(result) in page["text"][:400]
    assert all(name in seen[0]["text"] and name in seen[4]["text"] for name in NAMES)
    assert seen[0]["pictures"]
    assert seen[0]["lines"]
    assert seen[-1]["pictures"]


def test_ten_thousand_photos_make_a_small_page(plain):
    """Noise is the worst case for size, and so is a class for each row."""
    rows = torch.arange(10_000)
    noise = torch.rand(13, 3, 300, 300, generator=torch.Generator().manual_seed(0))
    result = replace(
        described(plain, class_names=[f"{n} {'x' * 200}" for n in range(10_000)]),
        adversarial=noise[:1].expand(10_000, -1, -1, -1),
        distance=torch.ones(10_000),
        labels=rows,
        clean_chance=torch.ones(10_000),
        robust_chance=torch.zeros(10_000),
        **dict.fromkeys(("attacked", "fooled_at", "clean_answer", "answer")),
        shown_rows=rows[:12],
        shown_clean=noise[1:],
    )
    page = result.to_html()

    assert page.count("<img") == 36
    assert len(page.encode()) < 5e6


def test_a_result_without_the_later_fields_has_a_page(plain):
    later = ("attacked", "clean_answer", "answer", "shown_rows", "shown_clean", "fooled_at")
    first = ("threat", "mean", "std", "seed", "settings", "device", "versions", "fingerprints")
    old = replace(plain, **dict.fromkeys(later), details={n: plain.details[n] for n in first})

    assert "stored without its originals" in old.to_html()
    assert old.to_csv().startswith("row,label,outcome,distance\n")


def test_no_cell_of_the_csv_is_a_formula(plain, tmp_path):
    names = ["=1+1", " @SUM(A1)", "a;=1+1", "-1", "-2+3", "\t=1", 'say "a,b"\r+1'] + ["x"] * 53
    described(plain, row_names=names).to_csv(tmp_path / "rows.csv")
    text = (tmp_path / "rows.csv").read_text()
    lines = list(csv.DictReader(io.StringIO(text)))

    assert [line["name"] for line in lines[:4]] == ["'=1+1", "' @SUM(A1)", "a;'=1+1", "-1"]
    assert {line["label"] for line in lines} == {*NAMES, "'=1+1"} - {"=1+1"}
    assert [line["outcome"] == "not broken" for line in lines] == (~TRUTH).tolist()
    for separator in ",;\t":
        cells = {
            c.strip() for line in csv.reader(io.StringIO(text), delimiter=separator) for c in line
        }
        assert {cell for cell in cells if cell.startswith(tuple("=+-@"))} <= {"-1"}


def test_markdown_gives_names_back_as_text(plain):
    tokens = MarkdownIt().enable("table").parse(plain.to_markdown())
    parts = [part for token in tokens for part in token.children or ()]

    assert {part.type for part in parts} == {"text", "strong_open", "strong_close"}
    assert set(NAMES) <= {part.content for part in parts}


def test_latex_leaves_no_special_character_bare(plain):
    lines = plain.to_latex().split("\n")[8:12]

    assert [re.split(r" & \d", line)[0] for line in lines] == [
        r"\textless{}script\textgreater{}alert(1)\textless{}/script\textgreater{}",
        "=1+1",
        r"\_\%\&\textbar{}",
        r"{[}a{]}(b) {*}c{*} {`}d{`} \$e\$\textbackslash{}",
    ]


def test_images_are_saved_and_the_users_own_are_never_replaced(plain, tmp_path):
    replace(plain, images={"cat/a.png": b"a", "b.png": b"b"}).save(tmp_path)
    assert dict(bl.load(tmp_path).images) == {"cat/a.png": b"a", "b.png": b"b"}
    (tmp_path / "images/mine.png").write_bytes(b"mine")

    for name in ("mine.png", "../mine.png"):
        with pytest.raises(bl.InputError, match="mine"):
            replace(plain, images={name: b"c"}).save(tmp_path, overwrite=True)
    replace(plain, images={"b.png": b"c"}).save(tmp_path)
    left = {file.name: file.read_bytes() for file in tmp_path.rglob("*.png")}
    assert left == {"mine.png": b"mine", "b.png": b"c"}
