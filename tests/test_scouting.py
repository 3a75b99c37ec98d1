"""The race's first steps, against known answers."""

import pytest
import torch
import torch.nn.functional as F
from models import Wrapped, linear_model, rows_for, small_cnn, truly_broken

from brinkline.core.judge import Judge
from brinkline.core.norms import EUCLIDEAN
from brinkline.demo import assets
from brinkline.evaluation.preparing.setting import open_setting
from brinkline.evaluation.racing.query_check import queries_beat_gradients
from brinkline.evaluation.racing.scouting import glance, scout


def broken_by_scouts(model, x, y, norm, eps, **options):
    with open_setting(model, (x, y), norm, eps, **options) as setting:
        judge = Judge(setting.whole)
        scout(judge, width=10)
    return judge.success


@pytest.mark.parametrize("classes", [2, 12, 25, 26])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.03), ("l2", 0.12)])
def test_scouts_alone_are_exact_on_a_linear_model(classes, norm, eps):
    model = linear_model(classes=classes)
    x, y = rows_for(model)
    expected = truly_broken(model, x, y, norm, eps)

    assert 0 < expected.sum() < len(x)
    assert torch.equal(broken_by_scouts(model, x, y, norm, eps, batch_size=7), expected)


@pytest.mark.parametrize("masked", [5, 30])
def test_classes_that_are_masked_out_hide_no_break(masked):
    plain = linear_model()
    model = Wrapped(plain, after=lambda logits: F.pad(logits, (0, masked), value=-torch.inf))
    x, y = rows_for(plain)

    found = broken_by_scouts(model, x, y, "linf", 0.03)

    assert torch.equal(found, truly_broken(plain, x, y, "linf", 0.03))


def test_a_step_towards_one_class_counts_when_another_wins():
    def model(x):
        rise = x.mean(1) - 0.5
        return torch.stack([0 * rise, rise - 1, 1000 * (rise - 0.09).relu() - 2], 1)

    x, y = torch.full((3, 4), 0.5), torch.zeros(3, dtype=torch.long)

    assert broken_by_scouts(model, x, y, "linf", 0.1).all()


def test_a_step_that_the_box_nearly_stops_keeps_its_largest_part():
    change, high = torch.tensor([[1e4, 1.5]]), torch.tensor([[0.9, 9]])

    found = EUCLIDEAN.project(change, torch.ones(1), -high, high)

    torch.testing.assert_close(found, torch.tensor([[0.9, 0.19**0.5]]), atol=1e-3, rtol=0)


def test_scouts_tell_a_loss_that_bends_from_a_straight_one():
    def bend_of(model, data, eps):
        with open_setting(model, data, "linf", eps, limit=40) as setting:
            return scout(Judge(setting.whole), width=10)[1]

    linear = linear_model(classes=10)

    assert bend_of(linear, rows_for(linear), 0.03) < 0.2
    assert bend_of(assets.adversarially_trained(), assets.DIGITS, 0.25) > 0.3


@pytest.mark.parametrize(("is_suspect", "passes"), [(False, 12), (True, 60)])
def test_a_suspect_model_gets_a_longer_check_by_queries(is_suspect, passes):
    model = small_cnn()
    with open_setting(model, rows_for(model, 8, shape=(3, 8, 8)), "linf", 0.002) as setting:
        judge, meter = Judge(setting.whole), setting.whole.model.meter
        pairs = glance(judge).standing(judge)
        before = meter.forward

        assert not queries_beat_gradients(judge, pairs, is_suspect)
        assert passes <= (meter.forward - before) / len(pairs) < passes + 10
