"""The outcome of one part of the rows, in a form that a file or another process can take."""

from dataclasses import asdict, dataclass, field

from torch import Tensor

from brinkline.core.findings import Finding
from brinkline.core.judge import NO_ANSWER
from brinkline.evaluation.running.messages import pack, unpack

_EXAMPLES = "adversarial"


@dataclass
class Part:
    examples: Tensor | None  # None once they are in the run's own array
    columns: dict[str, Tensor]  # one entry per row
    findings: list[Finding]
    stages: list[tuple[str, int, int, float]]
    spent: tuple[int, int, int]  # forward passes, backward passes, outputs that were NaN
    seconds: float
    images: dict[str, bytes] = field(default_factory=dict)  # empty once the run has put them away

    @property
    def finished(self) -> bool:
        return bool(self.columns["attacked"].all())

    @property
    def classified(self) -> bool:
        return bool((self.columns["clean_answer"] != NO_ANSWER).any())

    @property
    def breaks(self) -> int:
        return int(self.columns["distance"].isfinite().sum())

    def to_bytes(self) -> bytes:
        notes = [[asdict(found) for found in self.findings], self.stages, self.spent, self.seconds]
        examples = {} if self.examples is None else {_EXAMPLES: self.examples}
        return pack(notes, self.columns | examples, self.images)

    @classmethod
    def from_bytes(cls, content: bytes) -> "Part":
        (found, stages, spent, seconds), columns, images = unpack(content)
        examples, findings = columns.pop(_EXAMPLES, None), [Finding(**one) for one in found]
        return cls(examples, columns, findings, stages, spent, seconds, images)
