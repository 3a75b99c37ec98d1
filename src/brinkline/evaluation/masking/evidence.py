"""What the attack on one part of the rows showed of masking, as findings."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from brinkline.adapt.eot import FRESH_DRAWS
from brinkline.adapt.explaining import where_output, where_random
from brinkline.adapt.probes import input_symptom
from brinkline.core.findings import Finding
from brinkline.core.model import Model
from brinkline.core.problem import Problem
from brinkline.core.rows import spread
from brinkline.evaluation.masking.audit import PlainFigure
from brinkline.evaluation.masking.mending import Mended
from brinkline.evaluation.masking.signs import Sign
from brinkline.evaluation.preparing.setting import Setting

_PROBED_ROWS = 5
_RUGGED = Finding(
    "rugged-loss",
    "Restarts disagreed, so the loss is rugged and the search was widened. "
    "Thorough effort may break a few more rows.",
)
REASSURING = ("checks-passed", _RUGGED.kind)  # out of place beside a doubt about masking


@dataclass
class Evidence:
    setting: Setting
    mended: Mended
    misled: bool  # the best gradients at hand cannot be vouched for
    rugged: bool = False
    saturated: float = 0.0  # the share of the rows whose softmax is one-hot
    signs: list[Sign] = field(default_factory=list)
    plain: PlainFigure | None = None

    @property
    def own_model(self) -> Model:
        """With no remedy."""
        return replace(self.setting.whole.surrogate, forward=self.setting.logits)

    @cached_property
    def _probed(self) -> Problem:
        return self.setting.part(spread(self.setting.whole.all_rows(), _PROBED_ROWS))

    def findings(self, robust: Tensor) -> list[Finding]:
        setting, mended, moved = self.setting, self.mended, self._moved(robust)
        findings = []
        if mended.done:
            findings.append(Finding("masked-gradient", f"{mended.seen} {mended.done}{moved}"))
        elif self.saturated:
            message = (
                f"Vanishing gradient in {where_output(setting.logits, self._probed.x)}: the logits "
                f"are so large that on {self.saturated:.0%} of the rows their softmax is one-hot, "
                "and the cross-entropy has no gradient. The search attacked their margins."
            )
            findings.append(Finding("masked-gradient", message + moved))
        if setting.is_random:
            message = (
                f"Stochastic gradient in {where_random(setting.logits, self._probed.x)}: its "
                "output is random. The search averaged over draws (EOT), and each accuracy is the "
                f"mean chance of a right answer over up to {FRESH_DRAWS} fresh draws."
            )
            findings.append(Finding("random-model", message + ("" if findings else moved)))
        if self.misled and (robust > 0).any():
            seen = "" if mended.done else mended.seen
            if not seen and not findings:
                seen = input_symptom(self.own_model, self._probed.x, self._probed.goal)
            shown = "".join(f" {s.name}: {s.evidence}." for s in self.signs if s.shows)
            message = (
                f"{seen} Signs of masked gradients remain, and no remedy removed them.{shown} "
                "The true accuracy under attack may be much lower."
            )
            findings.append(Finding("masked-gradient", message.strip(), casts_doubt=True))
        elif self.signs and not self.misled:
            message = "On a sample of the rows, the search showed none of the five warning signs."
            findings.append(Finding("checks-passed", message))
        return findings + [_RUGGED] * (self.rugged and not self.misled)

    def _moved(self, robust: Tensor) -> str:
        if self.plain is None:
            return ""
        rows = self.plain.rows
        sample = "" if len(rows) == len(self.setting.whole) else f"On {len(rows)} of the rows, a"
        return (
            f" {sample or 'A'}ccuracy under attack moved from {self.plain.chance.mean():.1%}, "
            f"which plain PGD leaves, to {robust[rows].float().mean():.1%}."
        )
