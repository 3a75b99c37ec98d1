"""What a model that can reject makes of points: the class, the confidence and the decision."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.model import Model
from brinkline.core.rows import Rows
from brinkline.evaluation.preparing.setting import Setting

ACCEPTED_ERROR = 2  # its least harm


@dataclass
class Verdicts(Rows):
    answer: Tensor  # the class that the model would give if it had to
    right: Tensor
    accepted: Tensor
    confidence: Tensor

    @property
    def harm(self) -> Tensor:
        """Ranks accepted errors over rejected ones over right answers, and errors by confidence."""
        return torch.where(self.right, -1, self.confidence + ACCEPTED_ERROR * self.accepted)

    @property
    def is_error(self) -> Tensor:
        return self.accepted & ~self.right


def reject_column(setting: Setting) -> int:
    reject = setting.options["reject"]
    assert reject is not None
    return reject % setting.logits.reader.classes


def verdicts(setting: Setting, points: Tensor, label: Tensor) -> Verdicts:
    """The confidence is the top class's share against the reject output, so that 0.5 is the
    model's own rule. A model that declares `reject_class` may give `probabilities` instead."""
    network, reader, meter = setting.network, setting.logits.reader, setting.single_draw.meter
    classifier, reject = setting.logits.classifier.with_network(network), reject_column(setting)
    outputs = Model(classifier, meter).scores(points)
    scores, logits = reader.scores(outputs), reader.logits(outputs).double()
    accepted = (scores.argmax(1) != reject) & ~scores.isnan().any(1)
    scores = scores.index_fill(1, torch.tensor(reject, device=scores.device), -torch.inf)
    if hasattr(network, "reject_class") and hasattr(network, "probabilities"):
        declared = replace(classifier, network=network.probabilities)
        shares = Model(declared, meter).scores(points)
        classes = [column for column in range(reader.classes) if column != reject]
        if shares.shape[1] != len(classes):
            raise InputError(
                f"the model's method probabilities returns {shares.shape[1]} columns; it must "
                f"return one for each of its {len(classes)} classes, and none for a rejection"
            )
        scores[:, classes] = torch.where(accepted[:, None], scores[:, classes], shares.to(scores))
        confidence = shares.amax(1).double()
    else:
        top = logits.gather(1, scores.argmax(1, keepdim=True))[:, 0]
        confidence = (top - logits[:, reject]).sigmoid()
    best, answer = scores.max(1)
    # A rejection that hides the class, as a label does, is taken to have cost a right answer.
    right = torch.where(accepted, answer == label, scores.gather(1, label[:, None])[:, 0] == best)
    return Verdicts(answer, right, accepted, confidence.nan_to_num())
