"""What a model really computes is proved, or the reason is given."""

import random
import re
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import Wrapped, linear_model, rows_for, truly_broken
from torch import nn

import brinkline as bl
from brinkline.core.judge import Judge
from brinkline.evaluation.preparing.setting import open_setting
from brinkline.evaluation.proving import Prover
from brinkline.proofs.plan import Method, Plan

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")
EPS = 0.04
MODEL = linear_model()
X, Y = rows_for(MODEL, 30)
ROBUST = ~truly_broken(MODEL, X, Y, "linf", EPS)


def certified(model, x=X, y=Y, **options):
    return bl.certify(model, (x, y), eps=EPS, method="crown", **options).certified


def why_unproved(model):
    with open_setting(model, (X, Y), "linf", EPS) as setting:
        return Prover(setting, Plan(Method.CROWN)).reason


def hooked():
    """Only with its hooks is it the model."""
    model = linear_model()
    model[1].weight.data *= -0.5
    model[1].register_forward_pre_hook(lambda _, inputs: -inputs[0])
    model[0].register_forward_hook(lambda _, __, output: output.mul_(2))
    return model


def through_an_alias(x):
    x.data.view(len(x), 2, -1)[:, 0].neg_()
    x[:, :12] *= -1
    return x


def through_an_undeclared_alias(x):
    x.unsafe_chunk(2, 1)[0].mul_(1.001)
    x[:, :12] /= 1.001
    return x


def in_inference_mode(x):
    with torch.inference_mode():
        return F.linear(
            F.dropout(x.reshape(len(x), 4, 6).flatten(1), training=False), *MODEL[1].parameters()
        )


def exported():
    batch = {0: torch.export.Dim("rows")}
    model = Wrapped(linear_model(), lambda x: x.double().float())
    return torch.export.export(model, (X,), dynamic_shapes=[batch]).module()


SAME = {
    "hooks": hooked,
    "aliases": lambda: Wrapped(MODEL, through_an_alias),
    "undeclared aliases": lambda: Wrapped(MODEL, through_an_undeclared_alias),
    "function": lambda: lambda x: (MODEL[1].weight @ x.T).T + MODEL[1].bias,
    "inference mode": lambda: in_inference_mode,
    "scripted": lambda: torch.jit.script(linear_model()),
    "traced": lambda: torch.jit.trace(linear_model(), X),
    "exported": exported,
    "float64": lambda: linear_model().double(),
    "unused branch": lambda: Wrapped(MODEL, after=lambda z: (z, F.gelu(z))),
    "softmax": lambda: Wrapped(MODEL, after=lambda z: z.softmax(-1)),
    "log-softmax": lambda: Wrapped(MODEL, after=lambda z: {"logits": z.log_softmax(1)}),
    "labels": lambda: Wrapped(MODEL, after=lambda z: z.softmax(1).argmax(1)),
    "large": lambda: Wrapped(MODEL, after=lambda z: z * 1e4),
    "small": lambda: Wrapped(MODEL, after=lambda z: z * 1e-4 - 1e-3),
}


@pytest.mark.parametrize("form", SAME)
def test_forms_of_one_model_get_its_exact_verdicts(form):
    assert 5 < ROBUST.sum() < 25
    assert torch.equal(certified(SAME[form]()), ROBUST)


def test_mean_and_std_are_part_of_the_model():
    undone = Wrapped(MODEL, lambda x: x * 0.2 + 0.4)
    assert torch.equal(certified(undone, mean=0.4, std=0.2), ROBUST)


@pytest.mark.parametrize("last", [lambda z: z, torch.sigmoid, lambda z: (z / 50 + 0.5)[:, 0]])
def test_one_output_is_two_classes(last):
    model = linear_model(classes=2)
    x, y = rows_for(model, 30)
    single = Wrapped(model, after=lambda z: last(z[:, 1:] - z[:, :1]))
    assert torch.equal(certified(single, x, y), ~truly_broken(model, x, y, "linf", EPS))


@pytest.mark.parametrize(
    "last", [lambda z: (500 * z.diff()).sigmoid().sigmoid(), lambda z: z.argmax(1).float()]
)
def test_one_output_whose_threshold_is_not_at_zero_gets_no_false_proof(last):
    linear = linear_model(classes=2)
    model, (x, _) = Wrapped(linear, after=last), rows_for(linear, 30)
    y = (model(x) > 0.5).long().flatten()
    with open_setting(model, (x, y), "linf", EPS) as setting:
        prover, judge = Prover(setting, Plan(Method.CROWN)), Judge(setting.whole)
        proved = torch.zeros_like(y) if prover.reason else prover.prove(judge)
    way = linear[1].weight.diff(dim=0).sign() * (1 - 2 * y[:, None])
    answers = (model((x + 0.999 * EPS * way).clamp(0, 1)) > 0.5).flatten()
    assert (answers != y).any()
    assert torch.equal(answers[proved > 0], y[proved > 0].bool())


def swallowing(x):
    try:
        return x if x.max() < 5 else -x
    except Exception:
        return x


def swapping_data(x):
    x.data = x.data.clamp(max=5)
    return x


def in_a_thread(x):
    results = []
    worker = threading.Thread(target=lambda: results.append(x + 0))
    worker.start()
    worker.join()
    return results[0]


def scripted_branch(x):
    return x if bool(x.max() < 5) else -x


def scripted_list(x):
    values: list[list[float]] = x.tolist()
    return -x if values[0][0] > 5 else x


class Drifting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + 1e-9 * self.calls)


class Rotating(nn.Module):
    """Its state changes no weight, and the scores hardly."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return x + 1e-9 * x.roll(self.calls, 1)


KEPT = torch.zeros(())
REFUSED = {
    "control flow": (lambda: lambda x: x if x.max() < 5 else -x, "control flow"),
    "swallowed": (lambda: swallowing, "control flow"),
    "scripted branch": (lambda: torch.jit.script(scripted_branch), "control flow"),
    "scripted list": (lambda: torch.jit.script(scripted_list), "could not be followed"),
    "numpy": (lambda: lambda x: torch.from_numpy(x.detach().numpy()), r"numpy\(\)|outside torch"),
    "list": (lambda: lambda x: x + 0 * x.tolist()[0][0], r"tolist\(\)|outside torch"),
    "data": (lambda: swapping_data, r"\.data"),
    "thread": (lambda: in_a_thread, "another thread"),
    "mask": (lambda: lambda x: x + x[x > 5].sum(), "shape that depends"),
    "faint noise": (lambda: lambda x: x + 1e-12 * torch.randn(24), "random numbers"),
    "rare noise": (lambda: lambda x: -x if random.random() < 1e-9 else x, "random numbers"),
    "numpy noise": (lambda: lambda x: x + 1e-12 * np.random.rand(), "random numbers"),  # noqa: NPY002
    "noise": (lambda: lambda x: x + torch.randn_like(x), "output is random"),
    "state": (Drifting, "each time"),
    "moving state": (Rotating, "each time"),
    "bits": (lambda: lambda x: x.view(torch.float32), "reads the bits"),
    "kept sum": (lambda: lambda x: x + KEPT.add_(0 * x.sum()), "into its state"),
    "rounding": (lambda: lambda x: (x * 255).round() / 255, "uses round"),
    "cast": (lambda: lambda x: x.half().float(), "computes in torch.float16"),
    "product": (lambda: lambda x: x * x, "uses mul"),
    "in place": (lambda: lambda x: (x.view(-1).sin_(), x)[1], "uses sin"),
    "gelu": (
        lambda: nn.Sequential(nn.Identity(), nn.GELU()),
        r"layer before\.1 \(GELU\) uses gelu",
    ),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("habit", REFUSED)
def test_what_cannot_be_proved_is_named(habit):
    before, reason = REFUSED[habit]
    assert re.search(reason, why_unproved(Wrapped(MODEL, before())))


def test_a_tensor_that_a_hook_keeps_stays_usable():
    model, kept = linear_model(), []
    model[1].register_forward_hook(lambda _, __, output: kept.append(output))
    certified(model)
    assert all(np.isfinite((each.detach() + 1).numpy()).all() for each in kept)


def test_a_twin_that_differs_proves_nothing():
    model = Wrapped(MODEL)
    model.exact_module = Wrapped(MODEL, after=lambda z: 3 * z)
    assert "scores are not those" in why_unproved(model)
