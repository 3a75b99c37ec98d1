"""Every feature as a call, with the files that it needs, for `everything.py` to time."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy
import pandas
import skops.io
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.ensemble import RandomForestClassifier
from torch import Tensor

import brinkline as bl
from brinkline.attacks.table import METHODS

_TIMED_OTHERWISE = ("accepted", "queries")  # as risk, and as evaluate by queries
_DEFENDED = """
import brinkline as bl
from torch import nn

def build():
    return nn.Sequential(bl.defences.{layer}, bl.load_model({model!r})).eval()
"""


@dataclass
class Feature:
    command: str
    options: dict[str, Any] = field(default_factory=dict)
    rows_divisor: int = 1  # a dear feature gets this many times fewer rows
    model: str = "module"  # these two name attributes of `Files`
    data: str = "arrays"
    recipe: str = ""  # for train, in place of the model

    def flags(self) -> list[str]:
        return [
            f"--no-{name}" if value is False else f"--{name.replace('_', '-')}={value}"
            for name, value in self.options.items()
        ]


def features(model: str, eps: str) -> dict[str, Feature]:
    attack_only = {"eps": eps, "prove": False}
    listed = {
        "evaluate, attacks only": Feature("evaluate", attack_only),
        "evaluate": Feature("evaluate", {"eps": eps}),
        "evaluate, L2": Feature("evaluate", {"norm": "l2", "eps": 0.3, "prove": False}),
        "evaluate, L1": Feature("evaluate", {"norm": "l1", "eps": 5, "prove": False}, 20),
        "evaluate, L0": Feature("evaluate", {"norm": "l0", "eps": 3, "prove": False}, 20),
        "evaluate, by queries": Feature("evaluate", {"eps": eps, "queries": 500}, 40),
        "evaluate, 8-bit pixels": Feature("evaluate", attack_only | {"pixels": "8bit"}),
        "evaluate, image folder": Feature("evaluate", attack_only, data="images"),
        "evaluate, ONNX": Feature("evaluate", attack_only, model="onnx"),
        "evaluate, .pt2": Feature("evaluate", attack_only, model="exported"),
        "evaluate, masked": Feature("evaluate", attack_only, 4, model="masked"),
        "evaluate, random": Feature("evaluate", attack_only, 40, model="random"),
        "evaluate, forest": Feature("evaluate", {"eps": eps}, 4, model="forest", data="table"),
        "compare": Feature("compare", attack_only, 2),
        "certify": Feature("certify", {"eps": eps, "seconds": 0.2}, 4),
        "smooth": Feature("smooth", {"sigma": 0.25, "draws": 1000}, 40),
        "risk": Feature("risk", {"eps": eps, "threshold": 0.5}, 40),
        "train, standard": Feature("train", {"epochs": 5}, recipe="standard"),
        "train, adversarial": Feature("train", {"epochs": 2, "eps": eps}, recipe="adversarial"),
    }
    for norm in ("linf", "l2", "l1", "l0"):
        listed[f"distance, {norm}"] = Feature("distance", {"norm": norm}, 20)
    for name, method in METHODS.items():
        options = {"method": name} | ({"eps": eps} if method.needs_radius else {})
        if name in _TIMED_OTHERWISE:
            continue
        if method.needs_gradient:
            listed[name] = Feature("attack", options, 1 if method.needs_radius else 20)
        else:
            listed[name] = Feature("attack", options | {"queries": 500}, 40)
    listed["transfer"] = Feature("attack", {"method": "transfer", "eps": eps, "sources": model}, 10)
    substitute = {"method": "substitute", "eps": eps, "training_queries": 1000, "queries": 2000}
    listed["substitute"] = Feature("attack", substitute, 10)
    return listed


class Files:
    """The user's model and images in each form that a feature takes, made when first asked for."""

    def __init__(self, model: str, x: Tensor, y: Tensor, folder: Path) -> None:
        self.module, self.folder = model, folder
        self.network = bl.load_model(model).eval().requires_grad_(False)
        # A single row that is wrong already would time nothing but the set-up.
        first_right = int((self.network(x[:32]).argmax(1) == y[:32]).byte().argmax())
        self.x, self.y = x.roll(-first_right, 0), y.roll(-first_right)

    @cached_property
    def arrays(self) -> str:
        numpy.savez(self.folder / "rows.npz", x=self.x, y=self.y)
        return str(self.folder / "rows.npz")

    @cached_property
    def images(self) -> str:
        pixels = self.x.mul(255).round().byte().permute(0, 2, 3, 1).squeeze(3).numpy()
        for row, (image, label) in enumerate(zip(pixels, self.y.tolist(), strict=True)):
            (self.folder / f"images/{label}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(self.folder / f"images/{label}/{row}.png")
        return str(self.folder / "images")

    @cached_property
    def exported(self) -> str:
        torch.export.save(self._program, self.folder / "net.pt2")
        return str(self.folder / "net.pt2")

    @cached_property
    def onnx(self) -> str:
        torch.onnx.export(self._program, f=self.folder / "net.onnx", verbose=False)
        return str(self.folder / "net.onnx")

    @cached_property
    def masked(self) -> str:
        return self._behind("BitDepth(5)", "masked")

    @cached_property
    def random(self) -> str:
        return self._behind(f"RandomCrop({self.x.shape[-1] - 2})", "random")

    @cached_property
    def table(self) -> str:
        self._frame.to_csv(self.folder / "table.csv", index=False)
        return str(self.folder / "table.csv")

    @cached_property
    def forest(self) -> str:
        forest = RandomForestClassifier(30, max_depth=6, random_state=0)
        forest.fit(self._frame.drop(columns="label"), self._frame["label"])
        skops.io.dump(forest, self.folder / "forest.skops")
        return str(self.folder / "forest.skops")

    @cached_property
    def _frame(self) -> pandas.DataFrame:
        """Each image's mean colours in nine squares, and whether its class is in the first half."""
        means = F.adaptive_avg_pool2d(self.x, 3).flatten(1).numpy()
        halves = (2 * self.y > self.y.max()).long()
        return pandas.DataFrame(means).add_prefix("mean").assign(label=halves.numpy())

    @cached_property
    def _program(self) -> torch.export.ExportedProgram:
        rows = self.x[:1].repeat(2, 1, 1, 1)
        return torch.export.export(
            self.network, (rows,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]
        )

    def _behind(self, layer: str, name: str) -> str:
        (self.folder / f"{name}.py").write_text(_DEFENDED.format(layer=layer, model=self.module))
        return f"{self.folder / name}.py:build"
