"""The MNIST and CIFAR-10 networks of Carlini and Wagner (2017), and how they were trained."""

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from brinkline.defences.fitting import Step, fit

Data = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Recipe:
    widths: tuple[int, int, int]  # of the first convolutions, the second ones and the dense layers
    rate: float
    halving_epochs: int | None = None  # the rate and the momentum halve this often


MNIST = Recipe((32, 64, 200), rate=0.1)
CIFAR10 = Recipe((64, 128, 256), rate=0.01, halving_epochs=10)


class Centre(nn.Module):
    """The authors' networks take pixels in -0.5..0.5."""

    def forward(self, x: Tensor) -> Tensor:
        return x - 0.5


def read_images(path: Path) -> Data:
    """An .npz with uint8 images `x`, channels first, and labels `y`."""
    with np.load(path) as arrays:
        return torch.from_numpy(arrays["x"]) / 255, torch.from_numpy(arrays["y"]).long()


def build(recipe: Recipe, image: Tensor) -> nn.Module:
    first, second, dense = recipe.widths
    layers: list[nn.Module] = [Centre()]
    for before, width in ((len(image), first), (first, second)):
        # Pooling before the ReLU computes the paper's function with a quarter of the ReLUs.
        layers += [nn.Conv2d(before, width, 3), nn.ReLU(), nn.Conv2d(width, width, 3)]
        layers += [nn.MaxPool2d(2), nn.ReLU()]
    features = nn.Sequential(*layers)(image[None]).numel()
    layers += [nn.Flatten(), nn.Linear(features, dense), nn.ReLU(), nn.Dropout(0.5)]
    layers += [nn.Linear(dense, dense), nn.ReLU(), nn.Linear(dense, 10)]
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.Linear):  # as Keras starts them
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers)


def trained(recipe: Recipe, data: Data, epochs: int, weights: Path, seed: int = 0) -> nn.Module:
    """The network in `weights`, which is trained first if that file is missing."""
    torch.manual_seed(seed)
    network = build(recipe, data[0][0])
    if not weights.exists():
        _train(network.to(memory_format=torch.channels_last), recipe, data, epochs, seed)
        save_file({name: w.contiguous() for name, w in network.state_dict().items()}, weights)
    network.load_state_dict(load_file(weights))
    return network.eval()


def _train(network: nn.Module, recipe: Recipe, data: Data, epochs: int, seed: int) -> None:
    def halving(step: Step) -> dict[str, float]:
        factor = 0.5 ** (step.epoch // recipe.halving_epochs) if recipe.halving_epochs else 1.0
        return {"lr": factor, "momentum": factor}

    def report(step: Step, loss: float) -> None:
        if (step.index + 1) % (step.total // epochs) == 0:
            print(f"epoch {step.epoch + 1} of {epochs}: loss {loss:.4f}", file=sys.stderr)

    fit(
        network,
        data,
        lambda batch, _: F.cross_entropy(network(batch[0]), batch[1]),
        epochs=epochs,
        optimiser=partial(torch.optim.SGD, lr=recipe.rate, momentum=0.9),
        schedule=halving,
        seed=seed,
        progress=report,
    )
