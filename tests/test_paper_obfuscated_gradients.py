import re
from pathlib import Path

import pytest
import torch
from torch import nn

import brinkline as bl
from brinkline.defences import DefenseGAN, Thermometer


@pytest.fixture(autouse=True)
def papers(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "papers")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def brightness():
    """Class 1 where the four pixels sum to more than 2."""
    net = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    net[1].weight.data, net[1].bias.data = torch.tensor([[0.0] * 4, [10] * 4]), torch.zeros(2)
    net[1].bias.data[1] = -20
    return net


def test_quick_mode_prints_every_defence_and_keeps_its_cells(tmp_path, capsys, monkeypatch):
    from obfuscated_gradients import main
    from og_cells import Cells

    def unless_dear(cells, automatic=Cells.automatic):
        is_dear = cells.folder.name in ("pixel-defend", "defense-gan")  # seconds, at any size
        return cells.clean() if is_dear else automatic(cells)

    monkeypatch.setattr(Cells, "automatic", unless_dear)

    def printed(*more):
        main(["--quick", "--out", str(tmp_path), *more])
        return capsys.readouterr().out

    first = printed()
    assert len(re.findall(r"^\| .+ \| L(?:2|inf) .+% \|$", first, re.MULTILINE)) == 13
    assert "| `bl.Reparameterised` |" in first
    for name in ("attack", "evaluate", "train"):
        monkeypatch.setattr(bl, name, None)
    assert printed() == first
    *_, last = printed("--only", "jpeg").splitlines()
    assert last.startswith("| JPEG |")
    assert last in first


@pytest.mark.parametrize(("norm", "change"), [("linf", 0.2), ("l2", 0.1)])
def test_the_attack_by_hand_ends_at_the_linear_optimum(norm, change):
    from og_attacks import Ball, to_the_end

    x, y = torch.full((2, 1, 2, 2), 0.49), torch.tensor([0, 1])
    points = to_the_end(brightness(), Ball(norm, 0.2), 10)(x, y)
    torch.testing.assert_close(points, x + change * torch.tensor([1, -1]).view(2, 1, 1, 1))


def test_the_ramps_meet_the_thermometer_at_its_marks():
    from og_attacks import thermometer_ramps

    x = (torch.arange(16) / 16).view(1, 2, 2, 4)
    assert torch.equal(thermometer_ramps(x), Thermometer(16)(x))


def test_the_search_of_latents_finds_the_nearest_confident_error():
    from og_attacks import Ball, search_latents

    defence = DefenseGAN(nn.Unflatten(1, (1, 2, 2)), 4, starts=1, steps=50, rate=1)
    x = torch.full((1, 1, 2, 2), 0.3)
    points = search_latents(defence, brightness(), Ball("l2", 1), 300)(x, torch.tensor([0]))
    torch.testing.assert_close(points, torch.full_like(x, 2.5 / 4), atol=0.01, rtol=0)
