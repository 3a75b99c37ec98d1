"""Try the remedies that a diagnosis suggests on a few rows, and keep what helps most."""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from brinkline.adapt.candidates import Examination, examine, nearby_batches, noisy_batches
from brinkline.adapt.explaining import what_was_done, what_was_seen
from brinkline.adapt.learning import with_stand_ins
from brinkline.adapt.remedy import Remedy
from brinkline.adapt.stand_ins import dense_family, local_families
from brinkline.attacks.descent import Descent
from brinkline.core.errors import InputError
from brinkline.core.judge import Judge
from brinkline.core.model import Forward, Model
from brinkline.core.norms import LINF
from brinkline.core.problem import Problem
from brinkline.evaluation.setting import Setting
from brinkline.inputs.borrowing import own_process_state
from brinkline.inputs.classifier import Logits
from brinkline.inputs.outputs import Form
from brinkline.search.loop import Keep, run
from brinkline.search.rule import Jobs

_TRIAL_ROWS, _DENSE_BATCH = 16, 128
_TRIAL = Descent(10, lengths=(1, 1), softnesses=(0.2, 0.2), momentum=0.5)
_CLEAR_GAIN = 1.05
_FAITHFUL = 0.8  # the least fit of a stand-in that replaces a step which nothing else crosses


@dataclass(frozen=True)
class Mended:
    surrogates: list[Model]  # to attack with, the best first
    seen: str = ""  # the faults, in words
    done: str = ""  # the remedy, in words; empty if none helped
    is_rough: bool = False  # the remedy rests on a poor stand-in


def mend(setting: Setting) -> Mended:
    whole, plain = setting.whole, setting.whole.surrogate
    spread = whole.all_rows()[:: max(1, len(whole) // _TRIAL_ROWS)][:_TRIAL_ROWS]
    pilot = with_ball(setting.part(spread))
    examinations = examine(setting.logits, pilot, setting.options.get("reject"))
    if not examinations:
        return Mended([plain])
    trial = _Trial(pilot, examinations, setting.logits)
    baseline = trial.progress(Model(setting.logits, plain.meter, plain.differentiable))
    best, progress = trial.best_remedy()
    x, _ = nearby_batches(pilot)
    if progress <= baseline * _CLEAR_GAIN:
        # Probabilities may saturate on rows that the trial did not see, and their logits cannot.
        taps = [Model(r, plain.meter) for r in trial.remedies if r.tap and not r.bridges]
        if setting.logits.reader.form is Form.PROBABILITIES and not setting.is_random:
            plain = next((tap for tap in taps if _same_up_to_scale(tap, plain, pilot.x)), plain)
        return Mended([plain], what_was_seen(examinations, None, x))
    also_plain = [plain] if 2 * baseline > progress else []
    gaps = {place for found in examinations for place in found.diagnosis.gaps}
    return Mended(
        [Model(best, plain.meter), *also_plain],
        what_was_seen(examinations, best, x),
        what_was_done(best),
        is_rough=any(b.fit < _FAITHFUL for place, b in best.bridges.items() if place in gaps),
    )


def with_ball(problem: Problem) -> Problem:
    """Whether a gradient is any good shows in Linf too, where the tests of it work."""
    if problem.threat.eps is not None and not problem.threat.norm.sparse:
        return problem
    eps = 0.03 * (problem.x.max() - problem.x.min()).double()
    return replace(problem, threat=replace(problem.threat, norm=LINF, eps=eps))


class _Trial:
    """Measures a short search by how far it lowers the margin that the model really has."""

    def __init__(self, pilot: Problem, examinations: list[Examination], logits: Logits) -> None:
        self.pilot, self.examinations, self.meter = pilot, examinations, pilot.model.meter
        self.remedies = [remedy for found in examinations for remedy in found.remedies()]
        # The outermost scores that are not saturated.
        views: list[Forward] = [logits, *(remedy for remedy in self.remedies if remedy.tap)]
        for forward in views:
            self.yardstick = Model(forward, self.meter)
            if not _are_saturated(self._logits(pilot.x)):
                break
        self.clean = pilot.goal.margin(self._logits(pilot.x))

    def best_remedy(self) -> tuple[Remedy, float]:
        scored = [(remedy, self.progress(Model(remedy, self.meter))) for remedy in self.remedies]
        best, progress = _simplest_of_best(scored)
        # With no progress at all, the remedy that mends most is the one to build on.
        start = best if progress else self.remedies[-1]
        gaps = next(e for e in self.examinations if e.bare.eyes is start.eyes).diagnosis.gaps
        dense_rows = min(_DENSE_BATCH, self.meter.batch_size)
        for families, rows in ((local_families, len(self.pilot)), (dense_family, dense_rows)):
            with suppress(InputError, RuntimeError):
                batches = noisy_batches(self.pilot, min(rows, self.meter.batch_size))
                learned = with_stand_ins(start, gaps, batches, families)
                if learned != start:
                    scored.append((learned, self.progress(Model(learned, self.meter))))
                    start = learned
            # A dense fit takes thousands of passes, so it is the last resort.
            if _simplest_of_best(scored)[1]:
                break
        return _simplest_of_best(scored)

    def progress(self, surrogate: Model) -> float:
        problem = replace(self.pilot, surrogate=surrogate)
        rows = problem.all_rows()
        jobs = Jobs.on(problem, rows, start=problem.x)
        try:
            with own_process_state(1):
                ends = run(_TRIAL, Judge(problem), jobs, Keep.LAST).point
        except (InputError, RuntimeError):
            return 0.0
        closed = self.clean - problem.goal.margin(self._logits(ends))
        return max(float(closed.nan_to_num(0, 0, 0).mean()), 0.0)

    def _logits(self, x: Tensor) -> Tensor:
        with own_process_state(0):
            return self.yardstick.scores(x)


def _simplest_of_best(scored: list[tuple[Remedy, float]]) -> tuple[Remedy, float]:
    """The simplest remedy comes first, and a later one must clearly beat it."""
    most = max(progress for _, progress in scored)
    return next(pair for pair in scored if pair[1] * _CLEAR_GAIN >= most)


def _are_saturated(logits: Tensor) -> bool:
    tied = (logits.sort(1).values.diff() == 0).any(1)
    floored = logits.amin(1) == logits.min()
    return bool(tied.float().mean() > 0.25 or floored.float().mean() > max(0.25, 1 / len(logits)))


def _same_up_to_scale(first: Model, second: Model, x: Tensor) -> bool:
    one, other = (model.scores(x).double() for model in (first, second))
    one, other = one - one.mean(1, keepdim=True), other - other.mean(1, keepdim=True)
    return bool(torch.cosine_similarity(one.flatten(), other.flatten(), 0) > 1 - 1e-6)
