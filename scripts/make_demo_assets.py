"""Train the demo's two nets and copy its 1,000 digits into the package.

Usage: python scripts/make_demo_assets.py MNIST_TRAIN.npz MNIST_TEST.npz

Both files hold `x` (uint8, n x 1 x 28 x 28) and `y`.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from brinkline.attacks.pgd import ProjectedGradient, training_examples
from brinkline.core.norms import LINF
from brinkline.core.threat import Threat
from brinkline.demo import assets
from brinkline.inputs.data import read_data

EPOCHS, BATCH, DIGITS = 3, 100, 1000
ATTACK = ProjectedGradient(steps=5, random_start=True)


def train(x: Tensor, y: Tensor, eps: float) -> nn.Module:
    torch.manual_seed(0)
    net = assets.untrained()
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(x)).split(BATCH)]
    optimiser = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=len(batches))
    for step, rows in enumerate(batches):
        inputs = x[rows]
        if eps:
            # A full radius from the first step can collapse the net to a constant.
            radius = torch.tensor(eps * min(1, 4 * (step + 1) / len(batches)), dtype=torch.float64)
            threat = Threat(LINF, radius, torch.tensor(0.0), torch.tensor(1.0))
            inputs = training_examples(
                ATTACK, net, inputs, y[rows], classes=10, threat=threat, seed=step
            )
        optimiser.zero_grad()
        F.cross_entropy(net(inputs), y[rows]).backward()
        optimiser.step()
        schedule.step()
    return net


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    arguments = parser.parse_args()
    with np.load(arguments.test) as test:
        np.savez_compressed(assets.DIGITS, x=test["x"][:DIGITS], y=test["y"][:DIGITS])
    x, y = read_data(arguments.train, None, torch.float32, [])
    for name, eps in (("undefended", 0.0), ("adversarially_trained", assets.EPS)):
        weights = {key: value.half() for key, value in train(x, y, eps).state_dict().items()}
        save_file(weights, assets.FOLDER / f"{name}.safetensors")


if __name__ == "__main__":
    main()
