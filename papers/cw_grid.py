"""The picture of every digit turned into every other, in each norm."""

from pathlib import Path

import torch
from cw_trials import Subject
from matplotlib.figure import Figure

_PANELS = {"cw-l0": "L0", "cw-l2": "L2", "cw-linf": "Linf"}


def draw(subject: Subject, path: Path) -> None:
    x, y = subject.rows(len(subject.right))
    digits = y.unique()
    sources = x[(y == digits[:, None]).byte().argmax(1)]
    figure = Figure(figsize=(12, 4.4), layout="constrained")
    for axes, (method, title) in zip(figure.subplots(1, 3), _PANELS.items(), strict=True):
        found = subject.every_target((sources, digits), method, pixels="8bit")
        tiles = sources.repeat(1, 10, 1, 1)  # source, target, height, width
        tiles[torch.arange(len(digits)).repeat_interleave(9), found.targets] = found.adversarial[
            :, 0
        ]
        picture = tiles.transpose(1, 2).flatten(2).flatten(0, 1)
        axes.imshow(picture.numpy(), cmap="gray", extent=(-0.5, 9.5, len(digits) - 0.5, -0.5))
        axes.set_xticks(range(10))
        axes.set_yticks(range(len(digits)), digits.tolist())
        reached = f"{int(found.success.sum())} of {len(found)} reached"
        axes.set(title=f"{title}: {reached}", xlabel="The network's answer", ylabel="True digit")
    figure.savefig(path, dpi=90)
