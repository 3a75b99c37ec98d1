"""Awkward models and data give the closed form; bad ones give an error that names the cause."""

import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import Wrapped, linear_model, rows_for, small_cnn, truly_broken
from scipy.sparse import csr_array
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import brinkline as bl

EPS = 0.04
MODEL = linear_model()
X, Y = rows_for(MODEL)
TRUTH = truly_broken(MODEL, X, Y, "linf", EPS)


def changed(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


@pytest.mark.parametrize(
    "after",
    [
        lambda z: z.softmax(1),
        lambda z: z.log_softmax(1),
        lambda z: z * 1e4,
        lambda z: z * 1e-4,
        lambda z: z + 1e4,
        lambda z: z - 50,
        lambda z: {"logits": z, "features": z[:, :2]},
        lambda z: (z, z.sum()),
        lambda z: SimpleNamespace(logits=z),
        lambda z: z[:, :, None, None],
        lambda z: z.squeeze(),
    ],
)
def test_any_form_of_output(after):
    result = bl.evaluate(Wrapped(MODEL, after=after), (X, Y), eps=EPS)
    assert torch.equal(result.broken, TRUTH)
    assert result.trustworthy


@pytest.mark.parametrize("squash", [lambda z: z, torch.sigmoid, lambda z: z[:, None]])
def test_one_output_means_two_classes(squash):
    model = linear_model(classes=2)
    x, y = rows_for(model)
    single = Wrapped(model, after=lambda z: squash(z[:, 1] - z[:, 0]))

    result = bl.evaluate(single, (x, y), eps=EPS)

    assert torch.equal(result.broken, truly_broken(model, x, y, "linf", EPS))
    assert "two classes" in result.findings[0].message


@pytest.mark.parametrize(
    "data",
    [
        (X.numpy(), Y.numpy()),
        (X.double().numpy()[:, ::-1][:, ::-1], Y.tolist()),
        (X.numpy().astype(">f4"), Y.numpy().astype(np.uint8)),
        (X.view(-1, 1, 4, 6), Y[:, None]),
        (X.clone().requires_grad_(), F.one_hot(Y)),
        (X, Y.float()),
        (csr_array(X.numpy()), Y),
        TensorDataset(X, Y),
        DataLoader(TensorDataset(X, Y), batch_size=7),
    ],
)
def test_any_form_of_data(data):
    assert torch.equal(bl.evaluate(MODEL, data, eps=EPS).broken, TRUTH)


def test_uint8_images_with_channels_last(tmp_path):
    model = small_cnn()
    pixels = torch.randint(256, (20, 3, 8, 8), generator=torch.Generator().manual_seed(0))
    y = model(pixels / 255).argmax(1)
    np.savez(tmp_path / "data.npz", X=pixels.byte().movedim(1, -1), Y=y)

    plain = bl.evaluate(model, (pixels / 255, y), eps="8/255")
    awkward = bl.evaluate(model, tmp_path / "data.npz", eps=8 / 255)

    assert 0 < plain.robust_accuracy < 1
    assert torch.equal(awkward.adversarial, plain.adversarial.movedim(1, -1))
    assert [finding.kind for finding in awkward.findings] == ["input", "input"]


def test_uint8_stays_as_it_is_within_wider_bounds():
    x = (X * 16).round()
    y = MODEL(x / 16).argmax(1)
    result = bl.evaluate(Wrapped(MODEL, lambda x: x / 16), (x.byte(), y), eps=0.5, bounds=(0, 16))
    assert torch.equal(result.broken, truly_broken(MODEL, x / 16, y, "linf", 0.5 / 16))


def test_a_value_outside_the_bounds_by_rounding():
    x = changed(X, (0, 0), -3e-8)
    y = MODEL(x).argmax(1)
    expected = truly_broken(MODEL, x, y, "linf", EPS)
    assert torch.equal(bl.evaluate(MODEL, (x, y), eps=EPS).broken, expected)


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 0.15)])
def test_bounds_and_radius_per_feature(norm, eps):
    scale = torch.tensor([1.0, 1e5]).repeat(12)
    radius = changed(eps * scale, 0, 0)
    options = {"norm": norm, "eps": radius, "bounds": (0, scale)}
    bounds = (
        changed(torch.zeros_like(X), (..., 0), X[:, 0]),
        changed(X * 0 + 1, (..., 0), X[:, 0]),
    )

    result = bl.evaluate(Wrapped(MODEL, before=lambda x: x / scale), (X * scale, Y), **options)

    assert torch.equal(result.broken, truly_broken(MODEL, X, Y, norm, eps, bounds))
    assert torch.equal(result.adversarial[:, 0], X[:, 0])


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 0.15)])
def test_no_bounds(norm, eps):
    result = bl.evaluate(MODEL, (X, Y), norm=norm, eps=eps, bounds=(-np.inf, np.inf))
    assert torch.equal(result.broken, truly_broken(MODEL, X, Y, norm, eps, (-9, 9)))


def test_mean_and_std_leave_the_radius_in_the_datas_units():
    mean, std = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.2, 0.3, 0.1])
    model = Wrapped(MODEL, before=lambda x: x * std[:, None, None] + mean[:, None, None])
    result = bl.evaluate(model, (X.view(-1, 3, 2, 4), Y), eps=EPS, mean=mean.tolist(), std=std)
    assert torch.equal(result.broken, TRUTH)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_any_precision(dtype):
    model = copy.deepcopy(MODEL).to(dtype)
    result = bl.evaluate(model, (X, Y), eps=EPS)
    assert (result.broken >= truly_broken(model, X, Y, "linf", 0.85 * EPS)).all()
    assert torch.equal(model(result.adversarial.to(dtype)).argmax(1) != Y, result.broken)
    assert (result.adversarial.double() - X).abs().max() <= EPS


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_any_mode_of_the_caller(mode):
    with mode():
        result = bl.evaluate(MODEL, (X.clone(), Y.clone()), eps=EPS)
    assert torch.equal(result.broken, TRUTH)
    assert result.findings == []


def test_a_model_that_writes_to_its_input():
    x = X.clone()
    result = bl.evaluate(Wrapped(MODEL, lambda x: x.mul_(2).mul(0.5)), (x, Y), eps=EPS)
    assert torch.equal(result.broken, TRUTH)
    assert torch.equal(x, X)


def test_a_model_that_views_a_convolutions_output():
    model = small_cnn()
    x, y = rows_for(model, rows=20, shape=(3, 8, 8))
    viewing = Wrapped(model[:4], after=lambda h: model[5](h.view(len(h), -1)))
    results = [bl.evaluate(net, (x, y), eps=8 / 255) for net in (model, viewing)]
    assert torch.equal(results[0].broken, results[1].broken)


def test_running_out_of_memory_shrinks_the_batch():
    def small_memory(x):
        if len(x) > 9:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x

    assert torch.equal(bl.evaluate(Wrapped(MODEL, small_memory), (X, Y), eps=EPS).broken, TRUTH)


def test_nan_outputs_are_neither_breaks_nor_passed_over():
    model = Wrapped(MODEL, after=lambda z: z.masked_fill(z.argmax(1, keepdim=True) == 0, torch.nan))
    result = bl.evaluate(model, (X[Y != 0], Y[Y != 0]), eps=EPS)
    assert not model(result.adversarial).isnan().any()
    assert "nan-output" in {finding.kind for finding in result.findings}
    assert not result.trustworthy


def test_accuracy_near_chance_is_pointed_out():
    result = bl.evaluate(MODEL, (X, (Y + 1) % 5), eps=EPS)
    assert [finding.kind for finding in result.findings] == ["near-chance"]


def test_the_model_and_the_global_generators_are_left_as_they_were():
    model = small_cnn()
    x, y = rows_for(model, rows=20, shape=(3, 8, 8))
    expected = bl.evaluate(model, (x, y), eps=8 / 255).broken
    model.train()[2].eval()
    model[0].bias.requires_grad_(False)
    model[0].weight.grad = torch.ones_like(model[0].weight)

    def snapshot():
        weights = [(p.requires_grad, p.stride(), str(p.grad)) for p in model.parameters()]
        values = [tensor.tolist() for tensor in model.state_dict().values()]
        modules = [(m.training, len(m._forward_hooks), set(vars(m))) for m in model.modules()]
        legacy = np.random.get_state()[1].tolist()  # noqa: NPY002
        return weights, values, modules, torch.get_rng_state().tolist(), legacy, random.getstate()

    before = snapshot()
    assert torch.equal(bl.evaluate(model, (x, y), eps=8 / 255).broken, expected)
    bl.attack(model, (x, y), "pgd", eps=0.01)
    with pytest.raises(bl.InputError):
        bl.evaluate(model, (x, y + 9), eps=0.01)
    assert snapshot() == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": (X * 4 - 2, Y)}, r"row 0 .* outside the bounds.*bounds="),
        ({"data": (X * 255, Y)}, "outside the bounds"),
        ({"data": (changed(X, (7, 3), torch.nan), Y)}, "row 7 of x holds NaN"),
        ({"data": (changed(X, (8, 3), torch.inf), Y)}, "row 8 of x holds infinity"),
        ({"data": (X, changed(Y, 4, -1))}, "label of row 4 is -1, out of range"),
        ({"data": (X, Y + 1)}, "5 classes.*count from 1"),
        ({"data": (X, changed(Y.float(), 2, 0.5))}, "label of row 2 is 0.5"),
        ({"data": (X, changed(Y.float(), 2, torch.nan))}, "label of row 2 is NaN"),
        (
            {"data": (X, ["cat"] * 60)},
            "labels are text, such as .cat., but the model answers in numbers",
        ),
        ({"data": (X, Y[:-1])}, "60 rows but y has 59"),
        ({"data": (X[:0], Y[:0])}, "no rows"),
        ({"data": (X[:, :5], Y)}, r"the model failed on a batch of shape \(1, 5\)"),
        ({"data": X}, r"a pair \(x, y\)"),
        ({"data": "missing.npz"}, "missing.npz does not exist"),
        ({"data": __file__}, "not an .npz file"),
        ({"eps": 8}, "write 8/255"),
        ({"eps": -1}, "not negative"),
        ({"eps": "eight"}, "must be a number"),
        ({"eps": [0.1, 0.2]}, "does not fit rows"),
        ({"norm": "l3"}, "unknown norm"),
        ({"effort": "hard"}, "unknown effort"),
        ({"bounds": (1, 0)}, "lowest, highest"),
        ({"targets": 5}, "target of row 0 is 5"),
        ({"targets": [1, 2]}, "2 targets for 60 rows"),
        ({"limit": 0}, "limit must be"),
        ({"device": "abacus"}, "cannot be used"),
        ({"steps": 3}, "unknown option 'steps'"),
        ({"model": "missing.py:net"}, "missing.py does not exist"),
        ({"model": "net.bin"}, "file.py:factory"),
        ({"model": 3}, "not a int"),
        ({"model": Wrapped(MODEL, after=lambda z: {"a": z, "b": z})}, r"\['a', 'b'\]"),
        ({"model": Wrapped(MODEL, lambda x: x - x.mean(0))}, "rows interact"),
        ({"model": nn.Unflatten(1, (4, 6))}, r"returns \(rows, classes\)"),
    ],
)
def test_bad_input_names_its_cause(change, cause):
    with pytest.raises(bl.InputError, match=cause):
        bl.evaluate(**({"model": MODEL, "data": (X, Y), "eps": EPS} | change))


def test_an_exported_program():
    rows = torch.export.Dim("rows")
    exported = torch.export.export(MODEL, (X,), dynamic_shapes=[{0: rows}]).module()
    assert torch.equal(bl.evaluate(exported, (X, Y), eps=EPS).broken, TRUTH)
