"""The outcome of one part of the rows, in a form that a file or another process can take."""

import json
from dataclasses import asdict, dataclass

import safetensors.torch
import torch
from torch import Tensor

from brinkline.core.findings import Finding
from brinkline.core.judge import NO_ANSWER

_NOTES, _EXAMPLES = "notes", "adversarial"


@dataclass
class Part:
    examples: Tensor | None  # None once they are in the run's own array
    columns: dict[str, Tensor]  # one entry per row
    findings: list[Finding]
    stages: list[tuple[str, int, int, float]]
    spent: tuple[int, int, int]  # forward passes, backward passes, outputs that were NaN
    seconds: float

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
        text = torch.frombuffer(bytearray(json.dumps(notes).encode()), dtype=torch.uint8)
        tensors = {name: column.clone() for name, column in self.columns.items()} | {_NOTES: text}
        if self.examples is not None:
            tensors[_EXAMPLES] = self.examples.contiguous()
        return safetensors.torch.save(tensors)

    @classmethod
    def from_bytes(cls, content: bytes) -> "Part":
        tensors = safetensors.torch.load(content)
        findings, stages, spent, seconds = json.loads(tensors.pop(_NOTES).numpy().tobytes())
        examples = tensors.pop(_EXAMPLES, None)
        return cls(examples, tensors, [Finding(**f) for f in findings], stages, spent, seconds)
