import pytest
import torch
from models import Wrapped, linear_model, rows_for

import brinkline as bl
from brinkline.evaluation import targets


@pytest.fixture
def linear():
    model = linear_model()
    return model, *rows_for(model, 10)


@pytest.mark.parametrize("group_values", [1, 1 << 22])
@pytest.mark.parametrize(("case", "pick"), [("best", torch.min), ("worst", torch.max)])
def test_cases_agree_with_attacking_each_class(linear, case, pick, group_values, monkeypatch):
    monkeypatch.setattr(targets, "_GROUP_VALUES", group_values)
    model, x, y = linear
    every = (x.repeat(4, 1), y.repeat(4))
    aims = torch.cat([(y + n) % 5 for n in range(1, 5)])
    distance, shift = pick(
        bl.attack(model, every, "deepfool", targets=aims).distance.view(4, -1), 0
    )
    found = bl.attack(model, (x, y), "deepfool", targets=case)
    torch.testing.assert_close(found.distance, distance, rtol=0.01, atol=0)
    assert found.targets.equal((y + 1 + shift) % 5)
    assert model(found.adversarial).argmax(1).equal(found.targets)


def test_one_class_out_of_reach_fails_the_worst_case_only(linear):
    model, x, _ = linear
    never = Wrapped(model, after=lambda z: z - 1e3 * torch.eye(5)[3])
    data = x, never(x).argmax(1)
    worst = bl.attack(never, data, "bim", eps=1, targets="worst")
    assert not worst.success.any()
    assert worst.adversarial.equal(x)
    assert bl.attack(never, data, "cw-linf", targets="best", steps=20).success.all()
    assert bl.attack(never, data, "cw-linf", targets="worst", steps=20, reject=3).success.all()


def test_the_average_case_draws_each_wrong_class_by_the_seed():
    model = linear_model()
    data = rows_for(model, 1200)

    def draw(**options):
        return bl.attack(model, data, "fgsm", eps=0.1, targets="average", **options).targets

    shares = torch.bincount((draw() - data[1]) % 5) / 1200
    assert shares[0] == 0
    assert ((shares[1:] - 0.25).abs() < 0.05).all()
    assert draw(limit=50).equal(draw()[:50])
    assert not draw(seed=1).equal(draw())


def test_the_targets_are_stored(linear, tmp_path):
    model, x, y = linear
    found = bl.attack(model, (x, y), "fgsm", eps=0.3, targets="best")
    found.save(tmp_path)
    loaded = bl.load(tmp_path)
    assert loaded.targets.equal(found.targets)
    assert loaded.details["threat"]["targeted"]
    assert bl.attack(model, (x, y), "fgsm", eps=0.3).targets is None


def test_an_unknown_case_is_refused(linear):
    model, x, y = linear
    with pytest.raises(bl.InputError, match="class index, not 'easiest'"):
        bl.attack(model, (x, y), "cw-l2", targets="easiest")
