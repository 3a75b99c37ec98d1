"""L0 and L1: sizes, projections against slow exact answers, and the threat model."""

from itertools import combinations

import pytest
import torch

from brinkline.core import randomness
from brinkline.core.norms import MANHATTAN, PIXEL_COUNT, VALUE_COUNT
from brinkline.core.threat import Threat


def boxed_changes(seed, shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    origin = torch.rand(shape, generator=generator, dtype=dtype).mul(1.4).sub(0.2).clamp(0, 1)
    return torch.randn(shape, generator=generator, dtype=dtype), -origin, 1 - origin


def test_values_and_pixels_are_counted_differently():
    change = torch.zeros(1, 3, 2, 2)
    change[0, :, 0, 0] = torch.tensor([0.5, -0.5, 0.0])
    change[0, 2, 1, 1] = 1e-30
    assert VALUE_COUNT.size(change) == 3
    assert PIXEL_COUNT.size(change) == 2
    assert MANHATTAN.size(change) == 1


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_l1_projection_matches_bisection(seed, dtype):
    change, low, high = boxed_changes(seed, (6, 200), dtype)
    radius = torch.tensor([0, 1e-3, 0.5, 3, 40, 1000], dtype=dtype)

    def after(cut):
        return (change.sign() * (change.double().abs() - cut[:, None]).relu()).clamp(low, high)

    small, large = torch.zeros(6).double(), torch.full((6,), 10.0).double()
    for _ in range(60):
        middle = (small + large) / 2
        fits = MANHATTAN.size(after(middle)) <= radius
        small, large = torch.where(fits, small, middle), torch.where(fits, middle, large)
    found = MANHATTAN.project(change, radius, low, high)
    assert torch.allclose(found.double(), after(large), atol=2e-5)
    assert (MANHATTAN.size(found) <= radius * (1 + 1e-6)).all()


@pytest.mark.parametrize("norm", [VALUE_COUNT, PIXEL_COUNT], ids=lambda norm: norm.name)
def test_l0_projection_matches_brute_force(norm):
    change, low, high = boxed_changes(0, (4, 2, 2, 2))
    found = norm.project(change, torch.arange(4.0), low, high)
    wanted, clipped = norm.groups(change), norm.groups(change.clamp(low, high))
    for count in range(4):
        errors = []
        for kept in combinations(range(wanted.shape[2]), count):
            candidate = torch.zeros_like(wanted[count])
            candidate[:, kept] = clipped[count][:, kept]
            errors.append((candidate - wanted[count]).norm())
        assert (found - change)[count].norm() == pytest.approx(min(errors))
        assert norm.size(found)[count] <= count


@pytest.mark.parametrize("norm", [MANHATTAN, VALUE_COUNT, PIXEL_COUNT], ids=lambda norm: norm.name)
@pytest.mark.parametrize("eps", [0, 3])
def test_admitted_points_are_allowed_and_use_the_whole_radius(norm, eps):
    change, low, _ = boxed_changes(1, (20, 3, 4, 4), torch.float32)
    threat = Threat(norm, torch.tensor(eps).double(), torch.tensor(0.0), torch.tensor(1.0))
    origin = -low
    assert not threat.allows(origin, (origin + change).clamp(0, 1)).any()
    admitted = threat.admit(origin, origin + change)
    assert threat.allows(origin, admitted).all()
    assert norm.size(admitted - origin) == pytest.approx(torch.full((20,), eps), rel=1e-4)


def test_random_l1_changes_fill_the_ball():
    sizes = MANHATTAN.size(MANHATTAN.inside(randomness.row_keys(0, 4000), torch.empty(4000, 2)))
    assert sizes.max() <= 1
    assert (sizes <= 0.5).float().mean() == pytest.approx(0.25, abs=0.03)
