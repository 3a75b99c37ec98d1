"""Attack image files at their own size, and keep each example as a PNG file that still fools."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from brinkline.attacks.confident import repair
from brinkline.attacks.rounding import round_and_repair
from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.goal import Goal
from brinkline.core.judge import Judge
from brinkline.core.model import Model
from brinkline.core.norms import LINF
from brinkline.core.problem import Problem
from brinkline.core.rows import indices
from brinkline.evaluation.preparing.setting import Setting
from brinkline.evaluation.running.solved import Solved
from brinkline.evaluation.running.solving import Work
from brinkline.inputs.images.files import read_header, to_png
from brinkline.inputs.images.framing import Framing, as_levels
from brinkline.inputs.images.rows import ImageRows
from brinkline.inputs.pixels import in_8_bits

MOST_PIXELS = 25_000_000
_DETAIL = 2  # a smaller copy keeps this many pixels, along a side, for each that the model sees


class Photos:
    """Work that runs `work` on the photos themselves, through the model's resize and crop.

    `has_margin`: the work's examples lead by so much that they survive being enlarged.
    """

    def __init__(self, setting: Setting, source: ImageRows, work: Work, has_margin: bool) -> None:
        self.source, self.work, self.has_margin = source, work, has_margin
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
            return self._save(judge, self.work(judge), rows, files)
        judge.submit_clean()
        columns = []
        for place, row in enumerate(rows):
            part = judge.problem.take(judge.problem.all_rows()[place : place + 1])
            x = self.source.at_own_size(row).to(part.x)
            own = Judge(_through(framing, replace(part, x=x)))
            is_done = self.has_margin and self._by_smaller_copy(own, part, framing)
            columns.append(self._save(own, None if is_done else self.work(own), [row], files))
            judge.stages += own.stages
            judge.adversarial[place] = framing(own.adversarial)[0]
            judge.distance[place], judge.answer[place] = own.distance[0], own.answer[0]
        return {name: torch.cat([each[name] for each in columns]) for name in columns[0]}

    def fields(self, solved: Solved, fields: dict[str, Any]) -> dict[str, Any]:
        """A result's fields, with the files."""
        distance = fields["distance"].masked_fill(~fields["attacked"], torch.inf)
        saved = solved.column("saved", torch.full_like(distance, torch.inf))
        rows = indices(saved.isfinite())
        images = solved.examples.images([self.names[row] for row in rows.tolist()])
        message = f"PNG files that fool the model when read back: {len(rows):,}, under images/."
        if (saved[rows] > distance[rows] * 1.001).any():
            message += f" Rounded to 8 bits, their mean change is {saved[rows].mean():.4g}."
        if lost := int((distance.isfinite() & (distance > 0)).sum()) - len(rows):
            message += f" For {lost:,} more, no 8-bit image that does was found."
        notes = [Finding("images", message)] * bool(len(rows) + lost)
        return fields | {"images": images, "findings": fields["findings"] + notes}

    def _by_smaller_copy(self, own: Judge, seen: Problem, framing: Framing) -> bool:
        """Look for a change in blocks of pixels, of which the model sees only the means anyway."""
        x, threat = own.problem.x, own.problem.threat
        height, width = size = x.shape[2], x.shape[3]
        block = min(n // (_DETAIL * m) for n, m in zip(size, framing.resized(size), strict=True))
        if block < 2 or threat.norm is not LINF:
            return False
        small = threat.on_grid(F.avg_pool2d(x, block, ceil_mode=True))
        lost = seen.x - framing.smooth(small)

        def shown(points: Tensor) -> Tensor:
            return (framing.smooth(points) + lost).clamp(0, 1)

        scout = Judge(_through(shown, replace(seen, x=small)))
        self.work(scout)
        if 0 < scout.distance < torch.inf:
            change = (scout.adversarial - small).repeat_interleave(block, 3)[..., :width]
            own.submit_once(
                seen.all_rows(), change.repeat_interleave(block, 2)[:, :, :height].add_(x)
            )
        is_done = bool(own.success)
        own.stages += [(name, n * is_done, passes, time) for name, n, passes, time in scout.stages]
        return is_done

    def _save(
        self,
        judge: Judge,
        found: Mapping[str, Any] | None,
        rows: list[int],
        files: dict[str, bytes],
    ) -> dict[str, Tensor]:
        columns = dict(found or {})
        real = _as_real_images(judge, columns.get("targets"))
        saved = real.distance.masked_fill(judge.distance == 0, torch.inf)
        for place in indices(saved.isfinite()).tolist():
            levels = as_levels(real.adversarial[place])
            assert levels is not None  # a reader of the file gets the very values that were judged
            files[self.names[rows[place]]] = to_png(levels)
        return columns | {"saved": saved}


def photos_of(setting: Setting, work: Work, has_gradients: bool, has_margin: bool) -> Photos | None:
    """None unless the rows are image files, and examples can be made that survive saving."""
    source = setting.source
    if not isinstance(source, ImageRows):
        return None
    threat = setting.whole.threat
    is_real = source.framing is None and threat.levels is not None
    is_plain = setting.whole.x.shape[1:] == source.shape[1:] and not setting.is_random
    is_plain = is_plain and bool(threat.lower.min() == 0 and threat.upper.max() == 1)
    if not (is_plain and (has_gradients or is_real)):
        message = (
            "No PNG files were made. That takes bounds of 0..1, a model that is not random, and a "
            "gradient attack or else pixels='8bit' (--pixels 8bit) on images that need no resizing."
        )
        setting.findings.append(Finding("images", message))
        return None
    return Photos(setting, source, work, has_margin)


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


def _through(shown: Callable[[Tensor], Tensor], problem: Problem) -> Problem:
    def behind(model: Model) -> Model:
        return replace(model, forward=lambda x: model.forward(shown(x)))

    return replace(problem, model=behind(problem.model), surrogate=behind(problem.surrogate))


def _check_framing(source: ImageRows, framing: Framing, setting: Setting) -> None:
    threat = setting.whole.threat
    if any(t is not None and t.numel() > 1 for t in (threat.eps, threat.lower, threat.upper)):
        raise InputError("at their own sizes, photos take one number as eps, and two as bounds")
    for path in source.paths:
        height, width = read_header(path).size
        if height * width > MOST_PIXELS:
            raise InputError(
                f"{path} is {width}x{height}, past the limit of {MOST_PIXELS:,} pixels for an "
                "attack at its own size; make it smaller"
            )
        if not framing.is_followed((height, width), len(source.mode)):
            raise InputError(
                "the model's preprocessing is not a resize and a centre crop, so a photo cannot "
                "be attacked through it; use evaluate, which changes what the model sees"
            )


def _png_names(names: list[str]) -> list[str]:
    """cat.jpg becomes cat.png, unless that would be the name of two."""
    short = [str(PurePosixPath(name).with_suffix(".png")) for name in names]
    if len({name.casefold() for name in short}) == len(short):
        return short
    return [f"{name}.{row}.png" for row, name in enumerate(names)]
