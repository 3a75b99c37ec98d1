"""The defences, against closed forms, brute force and other libraries."""

import io
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.optimize import minimize
from torch import nn

import brinkline as bl
from brinkline import defences as d
from brinkline.defences.lid import local_dimension
from brinkline.defences.quilting import nearest
from brinkline.defences.total_variation import minimise
from brinkline.defences.wgan import critic_loss


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def network(channels):
    layers = nn.Conv2d(channels, 4, 3), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 3)).eval()


BUILDERS = {
    "bit depth": lambda shape: d.BitDepth(3),
    "thermometer": lambda shape: d.Thermometer(4),
    "jpeg": lambda shape: d.JPEG(),
    "crop": lambda shape: d.CropRescale(network(shape[0]), 4, crops=2),
    "resize": lambda shape: d.ResizePad(3),
    "variation": lambda shape: d.TotalVariation(steps=2),
    "quilting": lambda shape: d.Quilting(3, 1, 2),
    "pruning": lambda shape: d.prune_activations(network(shape[0])),
    "lid": lambda shape: d.LIDDetector(network(shape[0]), 4),
    "pixel": lambda shape: d.PixelDefend(d.PixelCNN(shape[0], 8, 4, 2), 0.3),
    "gan": lambda shape: d.DefenseGAN(d.Generator(shape, 2, (8,)), starts=2, steps=2),
}


def fitted(name, shape):
    defence, x = BUILDERS[name](shape), torch.rand(40, *shape)
    if name == "lid":
        return defence.fit(x, x.round(), reference=10)
    return defence.fit(x, 30) if name == "quilting" else defence


def drawn(defence, x):
    torch.manual_seed(1)
    return defence(x)


@pytest.mark.parametrize("shape", [(1, 5, 9), (3, 8, 6), (4, 7, 7)])
@pytest.mark.parametrize("name", BUILDERS)
def test_every_defence_agrees_across_modes_and_after_loading(name, shape):
    defence, x = fitted(name, shape), torch.rand(3, *shape)
    loaded, before = BUILDERS[name](shape), x.clone()
    loaded.load_state_dict(defence.state_dict())
    expected = drawn(defence, x.clone().requires_grad_()).detach()
    assert expected.isfinite().all()
    assert expected.is_contiguous()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(drawn(loaded, x.clone()), expected)
    assert defence(x[:0]).shape == (0, *expected.shape[1:])
    assert defence(x).shape == expected.shape
    assert torch.equal(x, before)
    assert all(weight.grad is None for weight in defence.parameters())
    assert defence.double()(x.double()).dtype == torch.float64


@pytest.mark.parametrize("name", ["thermometer", "jpeg", "variation", "quilting", "pixel", "gan"])
def test_gradients_are_masked_as_in_the_papers(name):
    assert not fitted(name, (3, 6, 6))(torch.rand(2, 3, 6, 6, requires_grad=True)).requires_grad


def test_bit_depth_and_thermometer_by_hand():
    x = torch.tensor([[0.0, 0.25, 0.49, 1.0]])
    assert (d.BitDepth(2)(x) * 3).tolist() == [[0, 1, 1, 3]]
    bits = d.Thermometer(4)(x).view(4, 4).tolist()
    assert bits == [[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 0, 0], [1, 1, 1, 1]]


@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_is_the_saved_file(channels):
    pixels, file = torch.randint(256, (11, 9, channels), dtype=torch.uint8), io.BytesIO()
    Image.fromarray(pixels.squeeze(2).numpy()).save(file, "JPEG", quality=40)
    ours = d.JPEG(40)(pixels.permute(2, 0, 1)[None] / 255)[0].permute(1, 2, 0).squeeze(2)
    assert np.array_equal((ours * 255).round(), np.asarray(Image.open(file)))


def assert_draws_cover(draws, outcomes):
    distances = (draws[:, None] - torch.cat(outcomes)).abs().flatten(2).amax(2)
    assert distances.amin(1).max() < 1e-5
    assert distances.amin(0).max() < 1e-5


def test_crops_are_all_the_rescaled_windows():
    x = torch.rand(1, 2, 5, 6)
    windows = [x[..., i : i + 4, j : j + 4] for i in range(2) for j in range(3)]
    outcomes = [F.interpolate(window, (5, 6), mode="bilinear") for window in windows]
    assert_draws_cover(d.RandomCrop(4)(x.expand(100, -1, -1, -1)), outcomes)


def test_crop_rescale_averages_probabilities():
    model, x = d.CropRescale(network(1), 3, crops=4), torch.rand(2, 1, 6, 6)
    mean = drawn(lambda x: sum(model.network(model.crop(x)).softmax(1) for _ in range(4)) / 4, x)
    torch.testing.assert_close(drawn(model, x).exp(), mean)


def test_resize_pad_gives_every_size_at_every_offset():
    x = torch.rand(1, 2, 4, 5)
    outcomes = [
        F.pad(
            F.interpolate(x, (4 + growth, 5 + growth), mode="bilinear"),
            (left, 2 - growth - left, top, 2 - growth - top),
        )
        for growth in range(2)
        for top, left in itertools.product(range(3 - growth), repeat=2)
    ]
    assert_draws_cover(d.ResizePad(2)(x.expand(300, -1, -1, -1)), outcomes)


def test_total_variation_reaches_the_minimum_and_ignores_dropped_pixels():
    x, kept = torch.rand(1, 1, 3, 4).double(), (torch.rand(1, 1, 3, 4) < 0.6).double()
    basis = torch.eye(12).view(12, 3, 4).double()
    steps = torch.cat([basis.diff(dim=axis).flatten(1) for axis in (1, 2)], 1).numpy()
    wanted, mask = x.flatten().numpy(), kept.flatten().numpy()

    def cost(z, sizes):
        return (mask * (z - wanted) ** 2).sum() + 0.1 * sizes.sum()

    def room(v):
        return np.concatenate([v[12:] - v[:12] @ steps, v[12:] + v[:12] @ steps])

    bounded = {"type": "ineq", "fun": room}
    best = minimize(lambda v: cost(v[:12], v[12:]), np.ones(29), constraints=bounded, tol=1e-10)
    z = minimise(x, kept, 0.1, 1000).flatten().numpy()
    assert cost(z, abs(z @ steps)) == pytest.approx(best.fun, rel=1e-4)
    assert torch.equal(minimise(x, kept, 0.1, 3), minimise(x * kept, kept, 0.1, 3))


@given(st.integers(1, 12), st.integers(0, 200))
def test_nearest_patches_are_those_of_brute_force(count, more):
    tiles, patches = torch.rand(7, 5).double(), torch.rand(count + more, 5).double()
    expected = torch.cdist(tiles, patches).topk(count, largest=False).indices
    assert torch.equal(nearest(tiles, patches, count).sort().values, expected.sort().values)


def test_quilting_rebuilds_an_image_from_its_own_patches_and_picks_among_neighbours():
    x = torch.rand(1, 2, 7, 5)
    torch.testing.assert_close(d.Quilting(3, 1, neighbours=1).fit(x, 300)(x), x)
    quilting = d.Quilting(2, 0, neighbours=2)
    quilting.load_state_dict({"patches": torch.arange(5.0).view(5, 1, 1, 1).expand(5, 1, 2, 2) / 4})
    assert quilting(torch.full((9, 1, 3, 5), 0.3)).unique().tolist() == [0.25, 0.5]


def test_pruning_keeps_units_as_sampling_with_replacement_does():
    x = torch.tensor([[0.0, 1.0, -2.0, 5.0], [0, 0, 0, 0], [0, 0, 3, 0]], requires_grad=True)
    draws = d.ActivationPruning(0.5)(x.repeat(20_000, 1)).view(-1, 3, 4)
    chance = 1 - (1 - x[0].abs() / 8) ** 2
    torch.testing.assert_close((draws[:, 0] != 0).float().mean(0), chance, atol=0.02, rtol=0)
    torch.testing.assert_close(draws.mean(0), x, atol=0.06, rtol=0)
    assert torch.autograd.grad(draws.sum(), x)[0].isfinite().all()


def test_pruning_follows_each_use_of_a_shared_layer_once():
    relu = nn.ReLU()
    block = nn.Sequential(nn.Linear(3, 3), relu)
    original, calls = nn.Sequential(block, block, relu), []
    pruned = d.prune_activations(original)
    for layer in pruned.modules():
        if isinstance(layer, d.ActivationPruning):
            layer.register_forward_hook(lambda *_: calls.append(1))
    pruned(torch.rand(2, 3))
    assert len(calls) == 3
    assert block[1] is relu


@pytest.mark.parametrize("dimension", [1, 3])
def test_local_dimension_of_a_flat_cloud(dimension):
    embed = torch.linalg.qr(torch.randn(8, dimension)).Q.T.double()
    rows, cloud = (torch.randn(count, dimension).double() @ embed for count in (100, 3000))
    assert local_dimension(rows, cloud, 50).median() == pytest.approx(dimension, rel=0.1)


def test_lid_rejects_rows_off_the_data_whatever_their_batch():
    net = nn.Sequential(nn.Linear(30, 20), nn.ReLU(), nn.Linear(20, 3))
    clean = torch.rand(900, 2) @ torch.rand(2, 30) / 2
    attacked = (clean + 0.2 * torch.randn(30).sign()).clamp(0, 1)
    state = torch.get_rng_state()
    detector = d.LIDDetector(net).fit(clean[:600], attacked[:600])
    assert torch.equal(state, torch.get_rng_state())
    assert net.training
    assert 0.01 < (detector(clean[600:]).argmax(1) == 3).float().mean() < 0.1
    assert (detector(attacked[600:]).argmax(1) == 3).float().mean() > 0.9
    assert torch.equal(detector(clean)[:, :3], net(clean))
    torch.testing.assert_close(detector(attacked[:1]), detector(attacked)[:1], atol=1e-3, rtol=1e-3)
    stored = clean[:600].clone().requires_grad_()
    assert torch.autograd.grad(detector(stored).sum(), stored)[0].isfinite().all()


def test_pixel_cnn_is_a_distribution():
    images = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 12).view(-1, 2, 2, 3)
    total = d.PixelCNN(2, levels=2, width=6, layers=3).log_likelihood(images).logsumexp(0)
    assert abs(total.item()) < 1e-5


@given(st.integers(1, 3), st.integers(1, 5), st.integers(1, 7), st.integers(1, 3))
def test_pixel_defend_is_the_naive_raster_pass(channels, height, width, layers):
    net = d.PixelCNN(channels, levels=8, width=6, layers=layers).double().requires_grad_(False)
    for weight in net.parameters():
        weight.normal_()  # so that every tap matters
    x = torch.rand(3, channels, height, width).double()
    naive = x.clone()
    for i, j, c in itertools.product(range(height), range(width), range(channels)):
        far = (torch.arange(8) - (7 * x[:, c, i, j, None]).round()).abs() > 2
        naive[:, c, i, j] = (
            net(naive)[:, c, i, j].masked_fill(far, -torch.inf).argmax(1).double() / 7
        )
    torch.testing.assert_close(d.PixelDefend(net, 2 / 7)(x), naive)


def test_pixel_defend_cleans_what_its_pixel_cnn_learned():
    stripes = (torch.arange(6) % 2).float().expand(64, 1, 6, 6)
    net = d.train_pixel_cnn(d.PixelCNN(1, 4, 16, 2), stripes, epochs=15, batch_size=16, rate=0.02)
    noisy = stripes + 0.8 * torch.rand_like(stripes) - 0.4
    assert torch.equal(d.PixelDefend(net, 1 / 3)(noisy.clamp(0, 1)), stripes)


def test_critic_loss_of_a_linear_critic():
    critic = nn.Sequential(nn.Flatten(), nn.Linear(4, 1))
    real, fake, slope = torch.rand(5, 1, 2, 2), torch.rand(5, 1, 2, 2), critic[1].weight[0]
    expected = (fake - real).mean(0).flatten() @ slope + 10 * (slope.norm() - 1) ** 2
    torch.testing.assert_close(critic_loss(critic, real, fake), expected)


def test_wgan_learns_its_data():
    image = torch.tensor([[0.1, 0.9], [0.8, 0.3]]).expand(8, 1, 2, 2)
    generator = d.Generator((1, 2, 2), 2, (8,))
    critic = nn.Sequential(nn.Flatten(), nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))
    state = torch.get_rng_state()
    with torch.no_grad():
        d.train_wgan(generator, image, critic=critic, steps=120, batch_size=16, rate=0.01)
    assert torch.equal(state, torch.get_rng_state())
    assert (generator(torch.randn(8, 2)) - image).abs().mean() < 0.06


def test_defense_gan_is_least_squares_for_a_linear_generator():
    basis, linear = torch.linalg.qr(torch.randn(12, 3)).Q, nn.Linear(3, 12, bias=False)
    linear.weight.data = basis
    defence = d.DefenseGAN(nn.Sequential(linear, nn.Unflatten(1, (1, 3, 4))), 3, steps=80)
    x = torch.rand(5, 1, 3, 4)
    expected = x.flatten(1) @ basis @ basis.T
    torch.testing.assert_close(defence(x).flatten(1), expected, atol=1e-4, rtol=0)


def test_defense_gan_keeps_the_best_start():
    x, generator = torch.rand(20, 1, 2, 2), d.Generator((1, 2, 2), 2, (8,))
    one, many = (
        F.mse_loss(d.DefenseGAN(generator, starts=starts, steps=1, rate=1e-6)(x), x)
        for starts in (1, 200)
    )
    assert many < 0.9 * one


GREY = torch.zeros(12, 1, 4, 4)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: d.BitDepth(0), "bits"),
        (lambda: d.JPEG(101), "quality"),
        (lambda: d.JPEG()(GREY[0]), "shaped"),
        (lambda: d.RandomCrop(5)(GREY), "does not fit"),
        (lambda: d.TotalVariation(keep=1.5), "keep"),
        (lambda: d.ActivationPruning(float("nan")), "samples"),
        (lambda: d.Quilting(3, 3), "overlap"),
        (lambda: d.Quilting()(GREY), "not fitted"),
        (lambda: d.Quilting(3).fit(GREY + 255), r"0\.\.1"),
        (lambda: d.Quilting(3).fit(GREY)(torch.zeros(1, 3, 4, 4)), "channels"),
        (lambda: d.prune_activations(nn.Linear(2, 2)), "after="),
        (lambda: d.LIDDetector(network(1), 2).fit(GREY, GREY, reference=4), "no adversarial"),
        (lambda: d.LIDDetector(network(1)).fit(GREY, GREY[:3]), "one example for each"),
        (lambda: fitted("lid", (1, 5, 5))(GREY), "another size"),
        (lambda: d.PixelDefend(d.PixelCNN(1, levels=4)), "one level"),
        (lambda: d.DefenseGAN(nn.Linear(2, 2)), "latents"),
        (lambda: d.train_wgan(d.Generator((1, 2, 2)), GREY), "makes images of shape"),
    ],
)
def test_bad_input_is_refused(call, cause):
    with pytest.raises(bl.InputError, match=cause):
        call()
