"""Attack image files at their own size, and keep each example as a PNG file that still fools."""

import io
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from brinkline.attacks.confident import repair
from brinkline.attacks.rounding import round_and_repair
from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.goal import Goal
from brinkline.core.judge import Judge
from brinkline.core.model import Model
from brinkline.core.rows import indices
from brinkline.evaluation.preparing.setting import Setting
from brinkline.evaluation.running.solved import Solved
from brinkline.evaluation.running.solving import Work
from brinkline.inputs.images.files import read_header, to_levels, to_png
from brinkline.inputs.images.framing import Framing
from brinkline.inputs.images.rows import ImageRows
from brinkline.inputs.pixels import in_8_bits

MOST_PIXELS = 25_000_000
_ALIKE = 3 / 255  # mean difference between a library's pipeline and the smooth copy of it


class Photos:
    """Work that runs `work` on the photos themselves, through the model's resize and crop."""

    def __init__(self, setting: Setting, source: ImageRows, work: Work) -> None:
        self.setting, self.source, self.work = setting, source, work
        self.row_of = {key: row for row, key in enumerate(setting.whole.key.tolist())}
        self.names = _png_names(setting.described["row_names"])
        if source.framing is not None:
            _check_framing(source, source.framing, setting)
            message = (
                f"Each image was changed at its own size, and then {source.framing} for the "
                "model. Distances are at its own size; the examples shown are what the model sees."
            )
            setting.findings[:] = [f for f in setting.findings if f.kind != "framing"]
            setting.findings.append(Finding("framing", message))

    def __call__(self, judge: Judge) -> Mapping[str, Tensor | bytes]:
        files: dict[str, bytes] = {}
        return {**self._columns(judge, files), **files}

    def _columns(self, judge: Judge, files: dict[str, bytes]) -> dict[str, Tensor]:
        rows = [self.row_of[key] for key in judge.problem.key.tolist()]
        if (framing := self.source.framing) is None:
            return self._attack(judge, rows, files)
        judge.submit_clean()
        columns = []
        for place, row in enumerate(rows):
            part = judge.problem.take(judge.problem.all_rows()[place : place + 1])
            x = self.source.at_own_size(row).to(part.x)
            model, surrogate = _through(framing, part.model), _through(framing, part.surrogate)
            own = Judge(replace(part, x=x, model=model, surrogate=surrogate))
            columns.append(self._attack(own, [row], files))
            judge.stages += own.stages
            judge.adversarial[place] = framing(own.adversarial)[0]
            judge.distance[place], judge.answer[place] = own.distance[0], own.answer[0]
        return {name: torch.cat([each[name] for each in columns]) for name in columns[0]}

    def fields(self, solved: Solved, fields: dict[str, Any]) -> dict[str, Any]:
        """A result's fields, with the files."""
        distance = fields["distance"].masked_fill(~fields["attacked"], torch.inf)
        saved = solved.column("saved", torch.full_like(distance, torch.inf))
        rows = indices(saved.isfinite())
        images = solved.images([self.names[row] for row in rows.tolist()])
        message = f"PNG files that fool the model when read back: {len(rows):,}, under images/."
        if (saved[rows] > distance[rows] * 1.001).any():
            message += f" Rounded to 8 bits, their mean change is {saved[rows].mean():.4g}."
        if lost := int((distance.isfinite() & (distance > 0)).sum()) - len(rows):
            message += f" For {lost:,} more, no 8-bit image that does was found."
        notes = [Finding("images", message)] * bool(len(rows) + lost)
        return fields | {"images": images, "findings": fields["findings"] + notes}

    def _attack(self, judge: Judge, rows: list[int], files: dict[str, bytes]) -> dict[str, Tensor]:
        columns: dict[str, Any] = dict(self.work(judge) or {})
        real = _as_real_images(judge, columns.get("targets"))
        saved = real.distance.masked_fill(judge.distance == 0, torch.inf)
        for place in indices(saved.isfinite()).tolist():
            judged = real.adversarial[place].cpu() * 255
            content = to_png(judged.round().byte())
            # The judge has seen exactly the values that a reader of the file will get.
            assert (to_levels(Image.open(io.BytesIO(content))) - judged).abs().max() < 1e-3
            files[self.names[rows[place]]] = content
        return columns | {"saved": saved}


def photos_of(setting: Setting, work: Work, has_gradients: bool) -> Photos | None:
    """None unless the rows are image files, and examples can be made that survive saving."""
    source = setting.source
    if not isinstance(source, ImageRows):
        return None
    is_real = source.framing is None and setting.whole.threat.levels is not None
    is_plain = setting.whole.x.shape[1:] == source.shape[1:] and not setting.is_random
    if not (is_plain and (has_gradients or is_real)):
        message = (
            "No PNG files were made. That takes a model that is not random, and either a gradient "
            "attack, or pixels='8bit' (--pixels 8bit) on images that need no resizing."
        )
        setting.findings.append(Finding("images", message))
        return None
    return Photos(setting, source, work)


def _as_real_images(judge: Judge, targets: Tensor | None) -> Judge:
    """A judge that holds the examples as 8-bit images within the same radius, if there are any."""
    problem, goal = judge.problem, judge.problem.goal
    if problem.threat.levels is not None:
        return judge
    if targets is not None:
        goal = Goal.reach(goal.label, targets, goal.wanted.shape[1])
    real = Judge(replace(problem, goal=goal, threat=in_8_bits(problem.threat)))
    rows = indices(judge.success & (judge.distance > 0))
    real.submit_once(rows, judge.adversarial[rows])
    rows = rows[~real.success[rows]]
    if problem.threat.eps is not None and not problem.threat.norm.sparse:
        repair(real, rows, judge.adversarial[rows])
    elif len(rows):
        exact = Judge(replace(problem, goal=goal))
        exact.adversarial[rows], exact.distance[rows] = judge.adversarial[rows], 1
        real.submit(rows, round_and_repair(exact, real.problem.threat).adversarial[rows])
    return real


def _through(framing: Framing, model: Model) -> Model:
    return replace(model, forward=lambda x: model.forward(framing(x)))


def _check_framing(source: ImageRows, framing: Framing, setting: Setting) -> None:
    threat = setting.whole.threat
    if any(t is not None and t.shape[1:].numel() > 1 for t in (threat.eps, threat.lower)):
        raise InputError("at their own sizes, photos take no eps or bounds per pixel")
    for path in source.paths:
        height, width = read_header(path).size
        if height * width > MOST_PIXELS:
            raise InputError(
                f"{path} is {width}x{height}, past the limit of {MOST_PIXELS:,} pixels for an "
                "attack at its own size; make it smaller"
            )
    if (framing.smooth(source.at_own_size(0)) - source[:1]).abs().mean() > _ALIKE:
        raise InputError(
            "the model's preprocessing is not a resize and a centre crop, so a photo cannot be "
            "attacked through it; use evaluate, which changes what the model sees"
        )


def _png_names(names: list[str]) -> list[str]:
    """cat.jpg becomes cat.png, unless that would be the name of two."""
    short = [str(PurePosixPath(name).with_suffix(".png")) for name in names]
    if len({name.casefold() for name in short}) == len(short):
        return short
    return [f"{name}.{row}.png" for row, name in enumerate(names)]
