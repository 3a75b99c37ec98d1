"""A hidden projection, against the same one with its gradient intact."""

import numpy as np
import pytest
import torch
from models import linear_model, rows_for
from torch import nn

import brinkline as bl

BASE = linear_model(features=96)
ROTATION = torch.linalg.qr(torch.randn(96, 96, generator=torch.Generator().manual_seed(0))).Q


class NearestSubspace(nn.Module):
    """Of four. Which changes it lets through depends on the row, so no fixed stand-in will do."""

    def __init__(self, hidden, noise=0.0):
        super().__init__()
        self.hidden, self.noise = hidden, noise

    def forward(self, x):
        rotation = ROTATION.numpy() if self.hidden else ROTATION
        parts = (((x.detach().numpy() if self.hidden else x) - 0.5) @ rotation).reshape(-1, 4, 24)
        kept = (parts**2).sum(2).argmax(1)
        parts = parts * (kept[:, None] == (np if self.hidden else torch).arange(4))[..., None]
        nearest = torch.as_tensor(parts.reshape(-1, 96) @ rotation.T + 0.5)
        return nearest + self.noise * torch.randn_like(x) if self.noise else nearest


@pytest.mark.parametrize("noise", [0, 0.003])
def test_the_attack_spends_its_radius_on_what_a_projection_lets_through(noise):
    open_, hidden = (nn.Sequential(NearestSubspace(*how), BASE) for how in ([False], [True, noise]))
    x = NearestSubspace(False)(rows_for(BASE, rows=16)[0]).clamp(0, 1)
    data = x, open_(x).argmax(1)
    known, found = (
        bl.evaluate(model, data, norm="l2", eps=0.2, effort="quick") for model in (open_, hidden)
    )
    assert 0.1 < known.robust_accuracy < 0.8
    assert found.robust_accuracy == pytest.approx(known.robust_accuracy, abs=0.03)
    assert "reparameterisation" in found.findings[0].message
