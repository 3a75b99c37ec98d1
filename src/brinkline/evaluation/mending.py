"""Try the remedies that a diagnosis suggests on a few rows, and keep what helps most."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from brinkline.adapt.diagnosis import diagnose
from brinkline.adapt.remedy import Remedy
from brinkline.adapt.watching import Operations, Submodules
from brinkline.attacks.descent import Descent
from brinkline.core import randomness
from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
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

_DIAGNOSIS_ROWS, _TRIAL_ROWS = 5, 16
_TRIAL = Descent(10, lengths=(1, 1), softnesses=(0.2, 0.2), momentum=0.5)
_CLEAR_GAIN = 1.05


@dataclass(frozen=True)
class Mended:
    """The surrogates to attack with, in order."""

    surrogates: list[Model]
    finding: Finding | None = None


def mend(setting: Setting) -> Mended:
    whole, plain = setting.whole, setting.whole.surrogate
    spread = whole.all_rows()[:: max(1, len(whole) // _TRIAL_ROWS)][:_TRIAL_ROWS]
    pilot = setting.part(spread)
    remedies = list(_candidates(setting.logits, pilot, plain.differentiable))
    if not remedies:
        return Mended([plain])
    if pilot.threat.norm.sparse or pilot.threat.eps is None:
        # Whether a gradient is any good shows in Linf too, where the trial's search works.
        eps = 0.03 * (pilot.x.max() - pilot.x.min()).double()
        pilot = replace(pilot, threat=replace(pilot.threat, norm=LINF, eps=eps))
    trial = _Trial(pilot, remedies, setting.logits)
    baseline = trial.progress(Model(setting.logits, plain.meter, plain.differentiable))
    scores = [trial.progress(Model(remedy, plain.meter)) for remedy in remedies]
    # The simplest remedy comes first, and a later one must clearly beat it.
    best = next(i for i, score in enumerate(scores) if score * _CLEAR_GAIN >= max(scores))
    if scores[best] <= baseline * _CLEAR_GAIN:
        # Probabilities may saturate on rows that the trial did not see, and their logits cannot.
        taps = [Model(r, plain.meter) for r in remedies if r.tap is not None and not r.bridges]
        if setting.logits.reader.form is Form.PROBABILITIES and not setting.is_random:
            plain = next((tap for tap in taps if _same_up_to_scale(tap, plain, pilot.x)), plain)
        return Mended([plain])
    mended = Model(remedies[best], plain.meter)
    also_plain = [plain] if 2 * baseline > scores[best] else []
    return Mended([mended, *also_plain], _finding(remedies[best], baseline / scores[best]))


def _candidates(logits: Logits, pilot: Problem, differentiable: bool) -> Iterator[Remedy]:
    """The simplest first. A healthy model has none."""
    x, moved = _nearby_batches(pilot)
    network, operations = logits.classifier.network, Operations()

    def suggested(eyes: Operations | Submodules, suspect: bool) -> list[Remedy]:
        bare = Remedy(logits, eyes)
        # Watching changes what a forward pass may do, so some models fail under it.
        with suppress(InputError, RuntimeError):
            found = diagnose(bare, x, moved)
            pilot.model.meter.forward += 2 * len(x)
            # The last tensor is the output itself, unless that is a label.
            inner = found.taps if logits.reader.form is Form.LABELS else found.taps[:-1]
            taps = [None, *dict.fromkeys(inner[-1:] + inner[:1])]
            bridge_sets = [{}, found.bridges] if found.bridges else [{}]
            every = [replace(bare, bridges=b, tap=tap) for b in bridge_sets for tap in taps]
            return every if suspect or found.was_cut else every[1:]
        return [bare] if isinstance(eyes, Operations) else []

    first = suggested(operations, not differentiable)
    if first and isinstance(network, nn.Module):
        yield from (remedy for remedy in suggested(Submodules(network), False) if remedy.bridges)
    yield from first
    if operations.met_thresholds:
        yield from suggested(Operations(smooths_thresholds=True), True)


def _nearby_batches(pilot: Problem) -> tuple[Tensor, Tensor]:
    """Far enough apart to cross coarse steps, in a direction that compression does not erase."""
    rows = torch.arange(_DIAGNOSIS_ROWS, device=pilot.x.device) % len(pilot)
    x, key = pilot.x[rows], randomness.row_keys(0, len(rows)).to(rows.device)
    noise = randomness.normal(key, x.shape[1:]).to(x)
    size = x.std(0) if x.ndim == 2 and len(pilot) > 1 else x.std()
    moved = x.lerp(x.roll(1, 0), 0.25) + 0.25 * noise * size.clamp_min(1e-3)
    return x, torch.clamp(moved, pilot.threat.lower, pilot.threat.upper)


class _Trial:
    """Measures a short search by how far it lowers the margin that the model really has."""

    def __init__(self, pilot: Problem, remedies: list[Remedy], logits: Logits) -> None:
        self.pilot = pilot
        # The outermost scores that are not saturated.
        views: list[Forward] = [logits, *(remedy for remedy in remedies if remedy.tap is not None)]
        for forward in views:
            self.yardstick = Model(forward, pilot.model.meter)
            if not _are_saturated(self._logits(pilot.x)):
                break
        self.clean = pilot.goal.margin(self._logits(pilot.x))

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


def _are_saturated(logits: Tensor) -> bool:
    tied = (logits.sort(1).values.diff() == 0).any(1)
    floored = logits.amin(1) == logits.min()
    return bool(tied.float().mean() > 0.25 or floored.float().mean() > max(0.25, 1 / len(logits)))


def _same_up_to_scale(first: Model, second: Model, x: Tensor) -> bool:
    one, other = (model.scores(x).double() for model in (first, second))
    one, other = one - one.mean(1, keepdim=True), other - other.mean(1, keepdim=True)
    return bool(torch.cosine_similarity(one.flatten(), other.flatten(), 0) > 1 - 1e-6)


def _finding(remedy: Remedy, share: float) -> Finding:
    steps = []
    if remedy.bridges:
        shapes = ", ".join(dict.fromkeys(str(shape) for shape, _ in remedy.bridges))
        steps.append(
            f"Shattered gradient: values of shape {shapes} follow earlier ones, but their "
            "derivative is missing, zero or wrong. The search bridged those steps (BPDA)."
        )
    if isinstance(remedy.eyes, Operations) and remedy.eyes.smooths_thresholds:
        steps.append(
            "Shattered gradient: the model thresholds or quantises values. The search "
            "differentiated smooth steps in their place (BPDA)."
        )
    if remedy.tap is not None:
        steps.append(
            "Vanishing gradient: the output is saturated or altered. The search attacked the "
            "logits further inside."
        )
    steps = steps or ["Missing gradient: the model turns gradients off. The search restored them."]
    effect = f"In a trial, the model's own gradient got {share:.0%} as far."
    return Finding("masked-gradient", " ".join([*steps, effect]))
