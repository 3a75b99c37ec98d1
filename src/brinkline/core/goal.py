"""What counts as fooling the model."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from brinkline.core.rows import Rows

ANY_CLASS = -1
# Scores move by a few units in the last place with the batch size and the memory layout.
_ROUNDING_NOISE = 32 * torch.finfo(torch.float32).eps


@dataclass
class Goal(Rows):
    label: Tensor
    wanted: Tensor  # bool (rows, classes): the answers that the attacker is after
    targeted: bool

    @classmethod
    def avoid(cls, label: Tensor, classes: int, reject: int | None = None) -> "Goal":
        """Any wrong class. `reject` is the model's class for "no answer", which is no win."""
        wanted = label[:, None] != torch.arange(classes, device=label.device)
        if reject is not None:
            wanted[:, reject] = False
        return cls(label, wanted, targeted=False)

    @classmethod
    def reach(cls, label: Tensor, target: Tensor, classes: int) -> "Goal":
        wanted = target[:, None] == torch.arange(classes, device=label.device)
        return cls(label, wanted, targeted=True)

    @property
    def target(self) -> Tensor:
        assert self.targeted
        return self.wanted.byte().argmax(1)

    def is_met(self, scores: Tensor) -> Tensor:
        answer = scores.argmax(1, keepdim=True)
        return self.wanted.gather(1, answer).squeeze(1) & ~scores.isnan().any(1)

    def margin(self, logits: Tensor, aim: Tensor | None = None) -> Tensor:
        """The best unwanted logit less the best wanted one; below zero, the goal is met.

        Where `aim` names a class, that class stands in for the best wanted one.
        """
        defended = logits.masked_fill(self.wanted, -torch.inf).max(1).values
        rival = logits.detach().masked_fill(~self.wanted, -torch.inf).argmax(1)
        if aim is not None:
            rival = torch.where(aim == ANY_CLASS, rival, aim)
        return defended - logits.gather(1, rival[:, None]).squeeze(1)

    def gaps(self, logits: Tensor) -> Tensor:
        """The margin to every class at once, shaped like `logits`."""
        return logits.masked_fill(self.wanted, -torch.inf).amax(1, keepdim=True) - logits

    def log_odds(self, logits: Tensor) -> Tensor:
        """Against the goal. Its gradient points where the cross-entropy's does, but never fades."""
        defended = logits.masked_fill(self.wanted, -torch.inf).logsumexp(1)
        return defended - logits.masked_fill(~self.wanted, -torch.inf).logsumexp(1)

    def is_clearly_met(self, logits: Tensor) -> Tensor:
        return self.margin(logits) < -rounding_noise(logits)

    def cross_entropy(self, logits: Tensor) -> Tensor:
        """The papers' loss, signed so that the attacker lowers it."""
        if self.targeted:
            return F.cross_entropy(logits, self.target, reduction="none")
        return -F.cross_entropy(logits, self.label, reduction="none")


def rounding_noise(logits: Tensor) -> Tensor:
    """Per row, the size below which a margin's sign is not to be relied on."""
    return _ROUNDING_NOISE * logits.nan_to_num(0, 0, 0).abs().amax(1)
