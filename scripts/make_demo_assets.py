"""Train the demo's two nets and copy its 1,000 digits into the package.

Usage: python scripts/make_demo_assets.py MNIST_TRAIN.npz MNIST_TEST.npz

Both files hold `x` (uint8, n x 1 x 28 x 28) and `y`. The weights differ from one processor or
version to another, so the demo's figures must be measured again afterwards.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

import brinkline as bl
from brinkline.demo import assets
from brinkline.inputs.data import read_data

DIGITS = 1000


def train(x: Tensor, y: Tensor, eps: float) -> nn.Module:
    torch.manual_seed(0)
    options = {"architecture": assets.untrained(), "epochs": 3, "batch_size": 100, "rate": 4e-3}
    if eps:
        return bl.train("adversarial", (x, y), eps=eps, carry=False, steps=5, **options)
    return bl.train("standard", (x, y), **options)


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
