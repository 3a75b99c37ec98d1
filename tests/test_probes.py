"""What a few rows must show of a model, however it hides it."""

import random

import pytest
import torch
from models import Wrapped, linear_model, rows_for
from torch import nn

import brinkline as bl
from brinkline.evaluation.preparing.setting import open_setting

MODEL = linear_model()
X, Y = rows_for(MODEL, rows=8)
HIDDEN = [lambda z: z + 1e4, lambda z: (z + torch.tensor([16.0, 0, 0, 0, 0])).softmax(1)]


def is_random(model, seed=0):
    with open_setting(model, (X, Y), "linf", 0.1, seed=seed) as setting:
        return setting.is_random


@pytest.mark.parametrize("after", HIDDEN)
def test_noise_and_rows_that_interact_behind_an_offset_or_a_softmax(after):
    assert not is_random(Wrapped(MODEL, after=after))
    assert is_random(Wrapped(MODEL, lambda x: x + 0.002 * torch.randn_like(x), after))
    with pytest.raises(bl.InputError, match="rows interact"):
        is_random(Wrapped(MODEL, lambda x: x - 0.01 * x.mean(0), after))


@pytest.mark.parametrize("draw", [random.random, lambda: float(torch.rand(()))])
def test_a_step_that_is_taken_on_few_calls(draw):
    model = Wrapped(MODEL, lambda x: x.round() if draw() < 0.1 else x)
    assert all(is_random(model, seed) for seed in range(5))


def test_a_layer_that_changes_its_weights_with_its_mode_is_handed_back():
    class Merging(nn.Identity):
        is_merged = False

        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    model = nn.Sequential(Merging(), linear_model())
    model.register_buffer("sparse", torch.eye(2).to_sparse())
    assert not is_random(model)
    assert (model[0].is_merged, model[0].training, model[1].training) == (False, True, False)


def test_a_list_of_arrays_and_a_radius_for_each_channel_of_a_signal():
    found = bl.attack(lambda x: [MODEL(x).detach().numpy()], (X, Y), "square", eps=0.3, queries=50)
    assert found.success.any()
    found = bl.attack(MODEL, (X.view(8, 2, 12), Y), "pgd", eps=[0.3, 0])
    assert found.success.any()
    assert torch.equal(found.adversarial[:, 1], X.view(8, 2, 12)[:, 1])
