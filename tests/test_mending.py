"""The gradient that a diagnosis restores, against the true one, and what healthy models pay."""

import pytest
import torch
import torch.nn.functional as F
from models import Wrapped, linear_model, rows_for, small_cnn
from torch import nn
from torch.utils.checkpoint import checkpoint

import brinkline as bl
from brinkline.evaluation.masking import adaptive
from brinkline.evaluation.masking.mending import mend
from brinkline.evaluation.preparing import setting as settings

MODEL = linear_model(features=48)
X, Y = rows_for(MODEL, rows=40)
MEAN = torch.full((1, 48), 0.5)


def rounded(x):
    return (x * 256).round() / 256


def in_chunks(rows):
    return lambda x: torch.cat([MODEL(rounded(chunk)) for chunk in x.split(rows)])


def half_through_data(x):
    layer = MODEL[1]
    first = F.linear(x[:, :20], layer.weight[:, :20], layer.bias)
    return first + F.linear(x[:, 20:].data, layer.weight[:, 20:])


def anti_adversary(x):
    """Alfarra et al. 2022: a step that makes the model surer of its own answer."""
    answer = MODEL(x).argmax(1)
    with torch.enable_grad():
        change = torch.zeros_like(x).requires_grad_()
        loss = F.cross_entropy(MODEL(x.detach() + change), answer)
        (gradient,) = torch.autograd.grad(loss, change)
    return MODEL(x - 0.1 * gradient.sign())


def spike_rates(x):
    """Integrate and fire."""
    charge, count = torch.zeros_like(x), 0
    for _ in range(16):
        charge = charge + x
        spikes = (charge >= 0.5).float()
        charge, count = charge - spikes, count + spikes
    return count / 16


HIDDEN = {
    "chunks": in_chunks(12),
    "row by row": in_chunks(1),
    "mean image": Wrapped(MODEL, lambda x: rounded(x - MEAN) + MEAN),
    "checkpoint": lambda x: checkpoint(Wrapped(MODEL, rounded), x, use_reentrant=False),
    ".data": half_through_data,
    "anti-adversary": anti_adversary,
    "spikes": Wrapped(MODEL, spike_rates),
}


def mended(model, x=X, y=Y):
    with settings.open_setting(model, (x, y), "linf", 0.05) as setting:
        meter = setting.whole.model.meter
        before = meter.forward + meter.backward
        return mend(setting), meter.forward + meter.backward - before


def least_cosine(surrogate, true_model, x):
    def difference(logits):
        return logits[:, 0] - logits[:, 1]

    x = x.clone().requires_grad_()
    (true,) = torch.autograd.grad(difference(true_model(x)).sum(), x)
    return F.cosine_similarity(
        surrogate.gradient(x, difference)[2].flatten(1), true.flatten(1)
    ).min()


@pytest.mark.parametrize("name", HIDDEN)
def test_the_true_gradient_is_restored_at_every_batch_size(name):
    surrogate = mended(HIDDEN[name])[0].surrogates[0]
    assert min(least_cosine(surrogate, MODEL, X[:rows]) for rows in (1, 5, 40)) > 0.98


def test_gradients_are_turned_back_on_in_the_fast_copy_of_a_cnn():
    class Careless(Wrapped):
        forward = torch.no_grad()(Wrapped.forward)

    net = small_cnn()
    x, y = rows_for(net, rows=8, shape=(3, 8, 8))
    assert least_cosine(mended(Careless(net), x, y)[0].surrogates[0], net, x) > 0.999


@pytest.mark.parametrize(
    "model",
    [
        Wrapped(MODEL, lambda x: 1 - x),
        Wrapped(MODEL, after=lambda z: z.softmax(1)),
        Wrapped(MODEL, after=lambda z: z.log_softmax(1)),
        Wrapped(MODEL, after=lambda z: z / 20),
    ],
)
def test_a_healthy_model_is_spared_the_trial(model):
    found, passes = mended(model)
    assert (found.seen, found.done) == ("", "")
    assert passes < 100


@pytest.mark.parametrize(
    "after",
    [
        lambda z: z.argsort(1).argsort(1).float(),
        lambda z: torch.tanh(200 * (z - z.topk(2).values.mean(1, keepdim=True))),
    ],
)
def test_a_saturated_output_is_searched_on_the_scores_before_it(after):
    found, _ = mended(Wrapped(MODEL, after=after))
    assert "Vanishing" in found.seen
    margins = found.surrogates[0].scores(X).diff()
    assert F.cosine_similarity(margins, MODEL(X).diff()).min() > 0.9999


def test_a_detector_is_not_said_to_make_gradients_vanish():
    class Guarded(nn.Module):
        reject_class = -1

        def forward(self, x):
            logits = MODEL(x)
            alarm = (x - 0.5).sum(1, keepdim=True)
            return torch.cat([logits, logits.amax(1, keepdim=True) + alarm], 1)

    assert mended(Guarded())[0].seen.startswith("Misleading gradient in Guarded.forward")


def test_a_checkpoint_is_not_taken_for_masking():
    net = small_cnn()
    x, y = rows_for(net, rows=8, shape=(3, 8, 8))
    found, passes = mended(lambda x: checkpoint(net, x, use_reentrant=False), x, y)
    assert (found.seen, passes) == ("", 10)


def test_noise_that_dwarfs_the_radius_shows_no_sign():
    noisy = Wrapped(MODEL, lambda x: x + 0.05 * torch.randn_like(x))
    sure = MODEL(X).topk(2).values.diff()[:, 0].argsort()[:5]
    for seed in range(3):
        options = {"eps": 1e-4, "effort": "quick", "prove": False, "seed": seed}
        assert bl.evaluate(noisy, (X[sure], Y[sure]), **options).trustworthy


def test_the_warning_signs_are_tested_on_a_few_parts_of_many(monkeypatch):
    tested = []
    monkeypatch.setattr(settings, "_count_parts", lambda *given, **named: 10)
    monkeypatch.setattr(adaptive, "remaining_signs", lambda *given: tested.append(given) or [])
    bl.evaluate(Wrapped(MODEL, rounded), (X, Y), eps=1e-3, effort="quick", prove=False)
    assert len(tested) == 4
