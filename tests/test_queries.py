"""Models that only answer queries, against the known optimum of a linear model and of a tree."""

import numpy as np
import pytest
import torch
from models import linear_model, lowest_margins, rows_for, small_cnn, true_distance, truly_broken

import brinkline as bl

MODEL = linear_model(features=12, classes=3)
X, Y = rows_for(MODEL, rows=20)
WEIGHT, BIAS = (value.detach().numpy() for value in MODEL.parameters())
RADII = {"linf": 0.06, "l2": 0.17, "l1": 0.3, "l0": 1}


def scores(x):
    return x.astype(np.float32).reshape(len(x), -1) @ WEIGHT.T + BIAS  # fails on a tensor


def probabilities(x):
    shares = np.exp(scores(np.asarray(x)))
    return shares / shares.sum(1, keepdims=True)


def labels(x):
    return scores(x).argmax(1)


def noisy_labels(x):
    return (scores(x) + 0.2 * np.random.randn(len(x), 3)).argmax(1)  # noqa: NPY002


class Counted:
    def __init__(self, function):
        self.function, self.rows, self.calls = function, 0, 0

    def __call__(self, x):
        self.rows, self.calls = self.rows + len(x), self.calls + 1
        return self.function(x)


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize(("function", "access"), [(labels, "labels"), (probabilities, "scores")])
def test_evaluate_breaks_what_gradients_break(function, access, norm):
    options = {"norm": norm, "eps": RADII[norm]}
    surely = bl.evaluate(MODEL, (X, Y), prove=False, **options).broken

    result = bl.evaluate(function, (X, Y), queries=400, **options)

    assert 0 < surely.sum() < len(X)
    assert torch.equal(result.broken, surely)
    assert result.details["access"] == access
    assert any("weaker evidence" in found.message for found in result.findings)
    assert not result.trustworthy


@pytest.mark.parametrize(
    ("method", "norm", "slack"),
    [
        ("queries", "l2", 1.03),
        ("queries", "linf", 1.01),
        ("hopskipjump", "l2", 1.06),
        ("hopskipjump", "linf", 1.1),
        ("rays", "linf", 1.01),
    ],
)
def test_labels_alone_find_the_smallest_change(method, norm, slack):
    found = bl.attack(labels, (X, Y), method, norm=norm, queries=400)

    excess = found.distance / true_distance(MODEL, X, Y, norm)
    assert (MODEL(found.adversarial).argmax(1) != Y).all()
    assert excess.min() > 0.999
    assert excess.median() < slack


@pytest.mark.parametrize(
    ("method", "share", "norm"),
    [("spsa", 0.9, "linf"), ("spsa", 0.9, "l2"), ("substitute", 0.5, "l2")],
)
def test_attacks_within_a_radius(method, share, norm):
    eps = RADII[norm]
    model = linear_model(features=12, classes=2)
    x, y = rows_for(model, rows=30)
    options = {"rounds": 1, "seeds": rows_for(model, 300, seed=1)[0]} if share < 0.9 else {}

    found = bl.attack(model, (x, y), method, norm=norm, eps=eps, queries=200, **options)

    assert (found.success >= truly_broken(model, x, y, norm, share * eps)).all()
    assert (found.success <= truly_broken(model, x, y, norm, eps)).all()


def test_transfer_spends_one_query_a_row():
    model, other = Counted(lambda x: MODEL(x).argmax(1)), linear_model(12, 3)
    other[1].weight.data += 0.05

    found = bl.attack(model, (X, Y), "transfer", eps=0.06, sources=[other, MODEL])

    assert (found.success >= truly_broken(MODEL, X, Y, "linf", 0.04)).all()
    assert model.rows < 2 * len(X) + 100
    with pytest.raises(bl.InputError, match="sources="):
        bl.attack(model, (X, Y), "transfer", eps=0.06)


CALLS = [
    (bl.evaluate, {"eps": 0.02}),
    (bl.evaluate, {"eps": 0.1, "norm": "l2", "surrogate": MODEL}),
    (bl.evaluate, {"eps": 0}),
    (bl.distance, {"norm": "l1"}),
    (bl.distance, {"norm": "l0", "targets": 1}),
    (bl.distance, {"pixels": "8bit"}),
    (bl.attack, {"method": "square", "eps": 0.02}),
    (bl.attack, {"method": "hopskipjump", "targets": "worst"}),
    (bl.attack, {"method": "rays", "eps": 0.02}),
]


@pytest.mark.parametrize(("call", "options"), CALLS)
@pytest.mark.parametrize(
    ("function", "rows", "queries"),
    [(labels, 1, 12), (labels, 3, 61), (scores, 2, 90), (noisy_labels, 20, 60)],
)
def test_the_budget_is_never_exceeded(call, options, function, rows, queries):
    model, x = Counted(function), (X[:rows] * 255).round() / 255
    result = call(model, (x, Y[:rows]), queries=queries, **options)
    assert model.rows == result.cost.forward_passes <= rows * queries


@pytest.mark.parametrize("queries", range(1, 9))
def test_a_tiny_budget_is_kept_or_refused(queries):
    model = Counted(labels)
    try:
        bl.distance(model, (X[:2], Y[:2]), queries=queries)
    except bl.InputError as error:
        assert "queries" in str(error)  # noqa: PT017
    assert model.rows <= 2 * queries


def test_queries_are_batched_and_make_any_model_a_black_box():
    model = Counted(MODEL)
    assert bl.evaluate(model, (X, Y), eps=0.03, queries=500).details["access"] == "scores"
    assert model.calls < model.rows / 20
    assert bl.evaluate(MODEL, (X, Y), eps=0.03, prove=False).details["access"] == "gradients"


def test_an_opaque_model_is_not_probed_for_gradients():
    model = Counted(labels)
    assert bl.evaluate(model, (X, Y), eps=1).robust_accuracy == 0
    assert model.rows < 5 * len(X) + 70


def test_a_pocket_that_noise_never_hits_is_reached_from_another_row():
    def pocket(x):
        return (np.abs(x.astype(float) - 0.7).max(1) < 0.05).astype(int)

    x = torch.cat([0.55 + 0.02 * X[:5], torch.full((1, 12), 0.7)])
    found = bl.distance(pocket, (x, [0] * 5 + [1]), norm="linf", queries=300)
    torch.testing.assert_close(found.distance[:5], 0.65 - x[:5].amin(1), rtol=0.02, atol=0)


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_scores_lead_a_single_row_to_a_class_that_noise_never_hits(norm):
    def narrow(x):
        return np.stack([np.abs(x.astype(float) - 0.7).sum(1), np.full(len(x), 1.5)], 1)

    assert bl.distance(narrow, (0.2 * X[:1], [0]), norm=norm, queries=3000).success.all()


def test_columns_keep_their_own_radius_and_whole_numbers():
    scale, seen = torch.tensor([1000.0] * 6 + [1.0] * 6), []
    x = torch.cat([(1000 * X[:, :6]).round(), X[:, 6:]], 1)
    eps = 0.06 * scale * (torch.arange(12) != 11)

    def table(rows):
        seen.append(rows.astype(float)[:, :6])
        return labels(rows / scale.numpy())

    options = {"bounds": (0, scale), "integer": list(range(6)), "queries": 400}
    result = bl.evaluate(table, (x, Y), eps=eps, **options)

    assert torch.equal(result.broken, truly_broken(MODEL, x / scale, Y, "linf", eps / scale))
    assert not (np.concatenate(seen) % 1).any()


@pytest.mark.parametrize("function", [labels, scores])
def test_a_radius_between_two_whole_numbers_is_as_good_as_the_lower(function):
    x = (50 * X).round()
    y = MODEL(x / 50).argmax(1)
    options = {"bounds": (0, 50), "integer": list(range(12)), "queries": 200}

    result = bl.evaluate(lambda rows: function(rows / 50), (x, y), eps=3.9, **options)

    assert torch.equal(result.broken, truly_broken(MODEL, x / 50, y, "linf", 3 / 50))


@pytest.mark.parametrize("shape", [(192,), (3, 8, 8), (8, 8, 3)])
def test_the_slopes_of_a_linear_model_lead_to_every_example(shape):
    model = linear_model(features=192, classes=4)
    x = rows_for(model, 30, shape=shape)[0].round()  # so that the bounds cut every side of the ball
    y = model(x).argmax(1)
    exact = truly_broken(model, x, y, "linf", 0.04)

    result = bl.evaluate(model, (x, y), eps=0.04, queries=400)
    found = bl.attack(model, (x, y), "square", eps=0.04, queries=400)

    assert 0 < exact.sum() < len(x)
    assert torch.equal(result.broken, exact)
    assert torch.equal(found.success, exact)
    assert found.cost.passes < 0.8 * result.cost.passes


def test_square_screens_out_no_row_whose_margin_falls_both_ways():
    def ridge(x):
        lead = 1 - 2 * (x - 0.5).mean((1, 2, 3))[:, None].abs()
        return torch.cat([lead, 0 * lead], 1)

    found = bl.attack(
        ridge, (torch.full((2, 1, 8, 8), 0.5), [0, 0]), "square", eps=0.05, queries=300
    )
    assert found.cost.forward_passes > 590


def test_square_screens_out_no_row_of_a_model_that_only_fine_detail_moves():
    stripes = (-1.0) ** torch.arange(16)

    def fine(x):
        lead = 0.5 - (x * (stripes + 0.03)).flatten(1).sum(1, keepdim=True) / 16
        return torch.cat([lead, 0 * lead], 1)

    data = torch.full((4, 1, 16, 16), 0.5), [0] * 4
    assert bl.attack(fine, data, "square", eps=0.05, queries=600).success.all()


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_square_finds_the_same_windows_wherever_the_channels_are(norm):
    net = small_cnn()
    x, y = rows_for(net, rows=12, shape=(3, 8, 8))
    options = {"norm": norm, "eps": {"linf": 0.1, "l2": 1.5}[norm], "queries": 80, "screen": False}

    first = bl.attack(net, (x, y), "square", **options)
    last = bl.attack(lambda x: net(x.movedim(-1, 1)), (x.movedim(1, -1), y), "square", **options)

    assert first.success.any()
    torch.testing.assert_close(last.adversarial.movedim(-1, 1), first.adversarial)


def test_a_random_model_is_judged_on_fresh_draws():
    result = bl.evaluate(noisy_labels, (X, Y), eps=0.06, queries=1000)

    margins = lowest_margins(MODEL, X, Y, "linf", 0.06).amin(1)
    assert (result.broken >= (margins < -0.3)).all()
    assert (result.broken <= (margins < 0.15)).all()


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_images_with_their_channels_last(norm):
    net = small_cnn()
    x, y = rows_for(net, rows=6, shape=(3, 8, 8))
    near = bl.distance(net, (x, y), norm=norm, effort="quick")

    def last(images):
        return net(torch.from_numpy(images.transpose(0, 3, 1, 2))).argmax(1).numpy()

    found = bl.distance(last, (x.movedim(1, -1), y), norm=norm, queries=1000)

    assert found.median < 1.8 * near.median


@pytest.mark.parametrize(
    ("method", "options", "cause"),
    [
        ("spsa", {"eps": 0.1}, "only labels"),
        ("pgd", {"eps": 0.1}, "needs gradients"),
        ("pgd", {"eps": 0.1, "queries": 10}, "takes no queries"),
        ("rays", {"queries": 0}, "queries must be"),
        ("substitute", {"eps": 0.1, "seeds": torch.zeros(5, 3)}, "shape"),
    ],
)
def test_refusals(method, options, cause):
    with pytest.raises(bl.InputError, match=cause):
        bl.attack(labels, (X, Y), method, **options)


def test_a_named_attack_says_when_it_had_no_gradient_to_follow():
    found = bl.attack(lambda x: MODEL(x.detach() + 0 * x), (X, Y), "bim", eps=0.06)
    assert "nothing to follow" in found.findings[-1].message


def test_distances_hold_in_half_precision():
    found = bl.distance(linear_model(12, 3).bfloat16(), (X, Y), norm="linf", effort="quick")
    assert (found.distance < true_distance(MODEL, X, Y, "linf") + 0.01).all()


def test_a_function_may_answer_in_the_labels_own_words():
    words = np.array(["owl", "bee", "yak", "ant", "cat"])

    def named(rows):
        return words[MODEL(torch.as_tensor(rows)).argmax(1).numpy()]

    result = bl.evaluate(named, (X, words[Y.numpy()].tolist()), eps=0.06, queries=300)

    assert result.clean_accuracy == 1
    assert result.broken.any()
    assert ((named(result.adversarial) != words[Y.numpy()]) == result.broken.numpy()).all()
    with pytest.raises(bl.InputError, match="labels are text"):
        bl.evaluate(MODEL, (X, words[Y.numpy()]), eps=0.06)
