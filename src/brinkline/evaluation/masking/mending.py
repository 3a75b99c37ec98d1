"""Try the remedies that a diagnosis suggests on a few rows, and keep what helps most."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from brinkline.adapt.candidates import Examination, examine, nearby_batches, noisy_batches
from brinkline.adapt.eot import with_fixed_draws
from brinkline.adapt.explaining import what_was_done, what_was_seen
from brinkline.adapt.learning import LESSONS, Lesson, with_stand_ins
from brinkline.adapt.mirroring import mirrored
from brinkline.adapt.probes import gradients_agree
from brinkline.adapt.remedy import DIAGNOSIS_ROWS, Remedy
from brinkline.adapt.watching import Place
from brinkline.core.errors import InputError
from brinkline.core.model import Model
from brinkline.core.problem import Problem
from brinkline.core.rows import spread
from brinkline.evaluation.masking.trial import Trial, with_ball
from brinkline.evaluation.preparing.setting import Setting
from brinkline.inputs.classifier import Logits
from brinkline.inputs.estimators.adapter import Estimator
from brinkline.inputs.outputs import Form, Reader
from brinkline.inputs.rejection import RejectBelow

_TRIAL_ROWS = 16
_CLEAR_GAIN, _RIVAL = 1.05, 0.9
_FAITHFUL = 0.8  # the least fit of a stand-in that replaces a step which nothing else crosses


@dataclass(frozen=True)
class Mended:
    surrogates: list[Model]  # to attack with, the best first
    seen: str = ""  # the faults, in words
    done: str = ""  # the remedy, in words; empty if none helped
    is_rough: bool = False  # the remedy rests on a poor stand-in
    has_gaps: bool = False  # something that moves with the input still has no gradient
    innermost: Model | None = None  # gives the first class scores that the model computes


def mend(setting: Setting) -> Mended:
    whole, plain = setting.whole, setting.whole.surrogate
    if isinstance(setting.network, Estimator):  # its twin was built to have gradients
        return Mended([plain])
    pilot = with_ball(setting.part(spread(whole.all_rows(), _TRIAL_ROWS)))
    if (behind := _healthy_behind_threshold(setting, pilot)) is not None:
        return Mended([plain], innermost=behind)
    examinations = examine(setting.logits, pilot, setting.options.get("reject"))
    if not examinations:
        return Mended([plain])
    if (logits := _true_logits(examinations, pilot)) is not None:
        return Mended([logits if _prefers_logits(setting) else plain], innermost=logits)
    remedies = [remedy for found in examinations for remedy in found.remedies()]
    trial = Trial(pilot, remedies, setting.logits)
    baseline = trial.progress(Model(setting.logits, plain.meter, plain.differentiable))
    scored = _scored_remedies(examinations, trial, baseline)
    most = max(baseline, *(made for _, made in scored))
    tapped = [(remedy, made) for remedy, made in scored if remedy.tap and made > _RIVAL * most]
    must_tap = trial.needs_tap and bool(tapped)
    best, progress = _simplest_of_best(tapped if must_tap else scored)
    x, _ = nearby_batches(pilot)
    taps = _examination_of(best, examinations).diagnosis.taps
    innermost = Model(replace(best, tap=taps[0]), plain.meter) if taps else None
    if progress <= baseline * _CLEAR_GAIN and not must_tap:
        inner = [Model(r, plain.meter) for r in trial.remedies if r.tap and not r.bridges]
        if _prefers_logits(setting):
            plain = next((tap for tap in inner if _same_up_to_scale(tap, plain, pilot.x)), plain)
        seen = what_was_seen(examinations, None, x)
        return Mended([plain], seen, has_gaps=bool(seen), innermost=innermost)
    # The trial is too small to rank close rivals. Equal progress means the same gradient.
    rivals = [
        (remedy, made)
        for remedy, made in scored
        if made > _RIVAL * progress and abs(made / progress - 1) > 1e-3
        if len(remedy.bridges) <= len(best.bridges) + 2
    ]
    others = [Model(_simplest_of_best(rivals)[0], plain.meter)] if rivals else []
    others += [plain] if 2 * baseline > progress else []
    gaps = _examination_of(best, examinations).diagnosis.gaps
    learned = [b.fit for place, b in best.bridges.items() if place in gaps and callable(b.through)]
    seen = what_was_seen(examinations, best, x)
    return Mended(
        [Model(best, plain.meter), *others],
        seen,
        # Looking past a threshold that we put on the model says nothing of the model.
        what_was_done(best) if seen or not isinstance(setting.network, RejectBelow) else "",
        is_rough=min(learned, default=1) < _FAITHFUL,
        # A gap before the last bridge, or after a tap, may lie on a path that the remedy avoids.
        has_gaps=bool(gaps and not best.bridges and not best.tap),
        innermost=innermost,
    )


def _healthy_behind_threshold(setting: Setting, pilot: Problem) -> Model | None:
    """Our own threshold masks nothing, so only the model behind it needs a diagnosis."""
    classifier, plain = setting.logits.classifier, pilot.surrogate
    network, is_plain = classifier.network, plain.differentiable and not plain.scripted
    if not (isinstance(network, RejectBelow) and is_plain) or setting.is_random:
        return None
    reader = Reader(Form.LOGITS, setting.logits.reader.classes - 1)
    inner = Logits(classifier.with_network(network.class_logits), reader)
    if examine(inner, pilot, None):
        return None
    return Model(lambda x: F.pad(inner(x), (0, 1)), plain.meter)


def _prefers_logits(setting: Setting) -> bool:
    """Probabilities may saturate on rows that the pilot lacks, and their logits cannot."""
    return setting.logits.reader.form is Form.PROBABILITIES and not setting.is_random


def _true_logits(examinations: list[Examination], pilot: Problem) -> Model | None:
    """The inner scores of a healthy model that ends in a softmax or a scale. It needs no trial."""
    for found in examinations:
        taps, symptoms = found.diagnosis.taps, found.diagnosis.symptoms
        if found.suspect or not taps:
            return None
        if any(place[0] != taps[0].place[0] or place <= taps[0].place for place in symptoms):
            return None
    own, tap = pilot.surrogate, Model(replace(found.bare, tap=taps[0]), pilot.model.meter)
    agree = gradients_agree(tap, own, pilot.x[:DIAGNOSIS_ROWS])
    return tap if agree and _same_up_to_scale(tap, own, pilot.x) else None


def _scored_remedies(
    examinations: list[Examination], trial: Trial, baseline: float
) -> list[tuple[Remedy, float]]:
    pilot, meter = trial.pilot, trial.pilot.model.meter
    scored: list[tuple[Remedy, float]] = []
    for remedy in trial.remedies:
        is_tangled = _examination_of(remedy, examinations).is_tangled
        if not (is_tangled and scored and _simplest_of_best(scored)[1] > 2 * baseline):
            scored.append((remedy, trial.progress(Model(remedy, meter))))
    best, progress = _simplest_of_best(scored)
    # Build on the remedy that mends most: a bridge may pay only once a later gap is filled.
    equals = [r for r, made in scored if r.eyes is best.eyes and made * _CLEAR_GAIN >= progress]
    start = max(equals, key=lambda remedy: len(remedy.bridges)) if progress else trial.remedies[-1]
    found = _examination_of(start, examinations).diagnosis
    tried = _learned(start, found.gaps, LESSONS, pilot)
    tried += filter(None, [mirrored(start, pilot)])
    for examination in [e for e in examinations if e.diagnosis.spanning][:1]:
        tap = start.tap if examination.bare.eyes is start.eyes else None
        across = replace(examination.bare, bridges=examination.diagnosis.spanning, tap=tap)
        tried += [across, *_learned(across, {}, LESSONS[:1], pilot)]
    return scored + [(remedy, trial.progress(Model(remedy, meter))) for remedy in tried]


def _learned(
    remedy: Remedy, gaps: dict[Place, list[Place]], lessons: Sequence[Lesson], pilot: Problem
) -> list[Remedy]:
    """The remedy after each lesson that changed it."""
    stages = [remedy]
    for lesson in () if remedy.row_by_row else lessons:
        with suppress(InputError, RuntimeError):
            batches = noisy_batches(pilot, min(lesson.batch_rows, pilot.model.meter.batch_size))
            if (learned := with_stand_ins(stages[-1], gaps, batches, lesson)) != stages[-1]:
                stages.append(learned)
    return stages[1:]


def _examination_of(remedy: Remedy, examinations: list[Examination]) -> Examination:
    return next(found for found in examinations if found.bare.eyes is remedy.eyes)


def _simplest_of_best(scored: list[tuple[Remedy, float]]) -> tuple[Remedy, float]:
    """The simplest remedy comes first, and a later one must clearly beat it."""
    most = max(progress for _, progress in scored)
    return next(pair for pair in scored if pair[1] * _CLEAR_GAIN >= most)


def _same_up_to_scale(first: Model, second: Model, x: Tensor) -> bool:
    one, other = (with_fixed_draws(model).scores(x).double() for model in (first, second))
    one, other = one - one.mean(1, keepdim=True), other - other.mean(1, keepdim=True)
    return bool(torch.cosine_similarity(one.flatten(), other.flatten(), 0) > 1 - 1e-6)
