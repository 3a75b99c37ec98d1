"""Paired differences, and the refusal to pair what does not belong together."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import Wrapped, linear_model, rows_for, small_cnn, truly_broken
from scipy import optimize, stats

import brinkline as bl
from brinkline.cli.main import main
from brinkline.evaluation.paired import interval, paired_difference

MODEL, OTHER = linear_model(), linear_model(seed=1)
X, Y = rows_for(MODEL)
CHANGES = torch.tensor([1.0, -1.0, 0.0]).double()


def counted(gained, lost, rows):
    place = torch.arange(rows)
    return paired_difference(place < gained, place >= rows - lost)


def tango(gained, lost, rows):
    """The lower end, from the closed form of the likeliest share of lost rows."""

    def score(mean):
        b = -gained - lost + (2 * rows - gained + lost) * mean
        share = (np.sqrt(b**2 + 8 * rows * lost * mean * (1 - mean)) - b) / (4 * rows)
        return (gained - lost - rows * mean - 1) / np.sqrt(rows * (2 * share + mean * (1 - mean)))

    highest = (gained - lost - 1) / rows - 1e-9
    return optimize.brentq(lambda mean: score(mean) - stats.norm.ppf(0.975), -1 + 1e-9, highest)


@given(st.integers(0, 30), st.integers(0, 30), st.integers(2, 2000))
def test_the_interval_is_tangos(gained, lost, alike):
    rows = gained + lost + alike
    found = counted(gained, lost, rows)

    assert (found.gained, found.lost) == (gained, lost)
    assert found.value == pytest.approx((gained - lost) / rows)
    assert found.low == pytest.approx(tango(gained, lost, rows), abs=1e-7)
    assert found.high == pytest.approx(-tango(lost, gained, rows), abs=1e-7)


def test_few_discordant_rows_are_clear_only_if_the_exact_test_agrees():
    for gained in range(1, 12):
        for lost in range(min(gained, 3)):
            exact = stats.binomtest(gained, gained + lost).pvalue < 0.05
            assert counted(gained, lost, 500).is_clear == exact


@pytest.mark.parametrize("rows", [1, 10, 40, 150])
def test_exact_coverage_for_right_or_wrong_answers(rows):
    gained, lost = torch.triu_indices(rows + 1, rows + 1)
    counts = torch.stack([gained, lost - gained, rows - lost], 1)
    low, high = interval(CHANGES, counts)
    shares = (1e-6, 0.002, 0.01, 0.03, 0.1, 0.25, 0.49)

    for better, worse in ((b, w) for b in (*shares, 0.9) for w in shares if b + w < 1):
        chance = stats.multinomial.pmf(counts.numpy(), rows, [better, worse, 1 - better - worse])
        assert chance[((low <= better - worse) & (better - worse <= high)).numpy()].sum() >= 0.95


@pytest.mark.parametrize("rows", [20, 200])
@pytest.mark.parametrize(
    ("changes", "shares"),
    [
        ([-0.05, 0.0, 0.05], [0.3, 0.4, 0.3]),  # the noise of the draws alone
        ([0.02, 0.03, -0.9], [0.49, 0.5, 0.01]),  # a rare large loss, which most samples miss
        ([-0.6, 0.2, 0.7], [0.2, 0.5, 0.3]),
    ],
)
def test_coverage_for_chances(rows, changes, shares):
    counts = np.random.default_rng(0).multinomial(rows, shares, 2000)
    low, high = interval(torch.tensor(changes).double(), torch.tensor(counts))

    truth = np.dot(changes, shares)
    assert ((low <= truth) & (truth <= high)).double().mean() >= 0.945


def test_small_changes_of_chance_give_a_narrow_interval():
    noise = 0.03 * torch.randn(1000, generator=torch.Generator().manual_seed(0))
    found = paired_difference(0.5 + 0.01 + noise, torch.full_like(noise, 0.5))

    assert 0 < found.low < 0.01 < found.high < 0.02


def test_models_results_and_folders_meet_in_one_comparison(tmp_path):
    stored = bl.evaluate(OTHER, (X, Y), eps=0.03)
    stored.save(tmp_path)
    entries = {"model": MODEL, "result": stored, "folder": tmp_path}

    comparison = bl.compare(entries, (X, Y), eps=0.03)

    first, second = (~truly_broken(m, X, Y, "linf", 0.03) for m in (MODEL, OTHER))
    found = comparison.difference("folder")
    assert (found.gained, found.lost) == ((second & ~first).sum(), (first & ~second).sum())
    assert found.high < 0
    assert comparison.difference("folder", "result").value == 0
    clean = comparison.difference("result", of="clean")
    assert clean.value == pytest.approx(stored.clean_accuracy - 1)


def test_models_may_read_the_same_rows_in_other_ways():
    model = small_cnn()
    x, y = rows_for(model, 8, shape=(3, 8, 8))
    channels_last = Wrapped(small_cnn().double(), before=lambda x: x.movedim(-1, 1))

    comparison = bl.compare([model, channels_last], (x.movedim(1, -1), y), eps=0)

    assert comparison.difference("Wrapped").value == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"eps": 0.02}, "differ in eps, 0.01 against 0.02"),
        ({"norm": "l2"}, "differ in norm"),
        ({"bounds": (-1, 1)}, "differ in bounds"),
        ({"targets": 0}, "differ in targeted"),
        ({"limit": 10}, "other rows, 60 against 10"),
        ({"data": (X.flip(0), Y.flip(0))}, "the labels differ"),
        ({"data": (X / 2, Y)}, "the values do not"),
    ],
)
def test_other_rows_or_threats_are_refused_before_any_attack(change, cause):
    stored = bl.evaluate(MODEL, (X, Y), eps=0.01, prove=False)
    started = []
    options = {"data": (X, Y), "eps": 0.01, "progress": lambda *_: started.append(1)} | change

    with pytest.raises(bl.InputError, match=cause):
        bl.compare([stored, OTHER], **options)
    assert not started


def test_a_result_on_8_bit_images_is_not_set_beside_a_continuous_one():
    data, kinds = ((255 * X).byte(), Y), ("8bit", "continuous", None)
    real, *continuous = (bl.evaluate(MODEL, data, eps=0, prove=False, pixels=p) for p in kinds)

    assert bl.compare(continuous).difference("Result #2").value == 0
    with pytest.raises(bl.InputError, match="differ in pixels"):
        bl.compare([real, continuous[0]])


def test_bad_requests_name_their_cause():
    stored, aimed = (
        bl.evaluate(MODEL, (X, Y), eps=0.01, prove=False, targets=t) for t in (None, 0)
    )
    for entries, options, cause in [
        ([stored], {}, "two or more"),
        ([stored, MODEL], {}, "give data"),
        ([stored, stored], {"eps": 0.3}, "eps would have no effect"),
        ([aimed, aimed], {}, "does not record its targets"),
        ([stored, bl.attack(MODEL, (X, Y), "fgsm", eps=0.01)], {}, "a result of attack"),
    ]:
        with pytest.raises(bl.InputError, match=cause):
            bl.compare(entries, **options)


def test_the_command_takes_trained_folders_and_marks_doubt(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=X, y=Y)
    trained = bl.train("standard", (X, Y), epochs=30, out="net")
    doubted = bl.evaluate(MODEL, (X, Y), eps=0.01, prove=False, effort="quick")
    doubted.findings.append(bl.Finding("masked-gradient", "[bold]Masked.", casts_doubt=True))
    doubted.save("doubted")

    def run(line):
        with pytest.raises(SystemExit) as exit_:
            main(["compare", *line.split()])
        return exit_.value.code, capsys.readouterr().out

    status, text = run("net doubted data.npz --eps 0.01 --no-prove --out out")

    assert status == 0
    assert f"{bl.evaluate(trained, (X, Y), eps=0.01, prove=False).robust_accuracy:.2%}\n" in text
    assert f"{doubted.robust_accuracy:.2%}?" in text
    assert "? doubted cannot be trusted. [bold]Masked." in text
    assert "net standard, doubted quick" in text
    status, again = run("out/1 out/2")
    assert status == 0
    assert again.splitlines()[3].split()[1:] == text.splitlines()[3].split()[1:]
    assert run("out/2 out/1 --out out")[0] == run("out/1 out/2 --limit 5")[0] == 2


def test_a_folder_of_another_run_is_refused_before_any_attack(tmp_path):
    models = [linear_model(), linear_model(seed=1)]
    first = bl.compare(models, (X, Y), eps=0.01, prove=False, out=tmp_path)
    assert torch.equal(bl.load(tmp_path / "2").broken, first.results["Sequential #2"].broken)
    models[1] = linear_model(seed=2)
    with pytest.raises(bl.InputError, match="the model's weights"):
        bl.compare(models, (X, Y), eps=0.01, prove=False, out=tmp_path, progress=pytest.fail)
    bl.compare(models, (X, Y), eps=0.01, prove=False, out=tmp_path, overwrite=True)
    assert not torch.equal(bl.load(tmp_path / "2").broken, first.results["Sequential #2"].broken)
