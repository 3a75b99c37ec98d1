"""The recipe for an ensemble of specialists."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.core.norms import LINF
from brinkline.core.rows import indices, rank_in_group
from brinkline.core.threat import Threat
from brinkline.defences.fitting import Step
from brinkline.defences.members import InTurn
from brinkline.defences.specialists import Specialists, check_threshold, class_subsets
from brinkline.inputs import probes
from brinkline.inputs.outputs import Form
from brinkline.training.examples import Strides, examples, scaled
from brinkline.training.job import Job
from brinkline.training.widening import widened

_USUAL_EPOCHS = 2
_SHARES_OF_RANGE = (1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)


def specialists(
    job: Job, *, threshold: float = 0.5, coverage: float = 0.8, rows_per_class: int = 500
) -> nn.Module:
    """Abbasi and Gagné (2017): a generalist, and two specialists for each class's confusions."""
    check_threshold(threshold)
    if not 0 < coverage <= 1:
        raise InputError(f"coverage is a share above 0 and at most 1, not {coverage!r}")
    if job.blueprint.reader.form not in (Form.LOGITS, Form.PROBABILITIES):
        raise InputError("specialists need an architecture that returns one score for each class")
    radii = _radii(job)
    generalist = job.fit(job.new_network(), stage="Generalist", usual_epochs=_USUAL_EPOCHS)
    fooling = _fooling_matrix(job, generalist, radii, rows_per_class)
    subsets = class_subsets(fooling, coverage)
    members = [
        _specialist(job, subset, f"Specialist {place} of {len(subsets) - 1}")
        for place, subset in enumerate(subsets[:-1], 1)
    ]
    if all(len(subset) == 1 for subset in subsets[:-1]):
        cause = "There are only two classes" if members else "FGSM fooled no row"
        job.warnings.append(f"{cause}, so no specialist can disagree with the generalist.")
    in_turn = InTurn([*members, generalist], job.blueprint.reader.form is Form.PROBABILITIES)
    model = Specialists(
        widened(in_turn, probes.sample_of(job.x).to(job.device)), subsets, threshold
    )
    model.fooling.copy_(fooling)
    return model


def _radii(job: Job) -> list[Threat]:
    """The user's radius, or else growing shares of the data's range: each column's in a table."""
    if job.given_threat is not None:
        if job.threat.norm.sparse:
            raise InputError(f"FGSM works in linf and l2, not in {job.threat.norm.name}")
        return [job.threat]
    lower, upper = job.x.aminmax(dim=0 if job.x.ndim == 2 else None)
    whole = Threat(LINF, (upper - lower).double(), lower, upper).to(job.device)
    return [scaled(whole, share) for share in _SHARES_OF_RANGE]


def _fooling_matrix(job: Job, network: nn.Module, radii: list[Threat], per_class: int) -> Tensor:
    """Row i: the shares of the wrong answers that FGSM first reaches from right ones of class i."""

    def answers(threat: Threat | None, x: Tensor, y: Tensor) -> Tensor:
        if threat is not None:
            x = examples(job, network, Strides(1), x, y, threat, seed=0)
        return job.logits(network, x).argmax(1)

    rows = indices(job.by_batch(partial(answers, None), job.x, job.y) == job.y)
    rows = rows[rank_in_group(job.y[rows], rows) < per_class]
    counts = torch.zeros(job.classes, job.classes)
    for threat in radii:
        if len(rows):
            found = job.by_batch(partial(answers, threat), job.x[rows], job.y[rows])
            counts.index_put_((job.y[rows], found), torch.ones(()), accumulate=True)
            rows = rows[found == job.y[rows]]
    return F.normalize(counts.fill_diagonal_(0), p=1)


def _specialist(job: Job, subset: list[int], stage: str) -> nn.Module:
    network, known = job.new_network(), torch.isin(torch.arange(job.classes), torch.tensor(subset))
    rows, unknown = known[job.y], ~known.to(job.device)

    def loss(batch: Sequence[Tensor], step: Step) -> Tensor:
        logits = job.logits(network, batch[0]).masked_fill(unknown, -torch.inf)
        return F.cross_entropy(logits, batch[1])

    # With one class there is nothing to learn. A batch norm cannot train on one row.
    if len(subset) > 1 and rows.sum() > 1:
        job.fit(network, loss, (job.x[rows], job.y[rows]), stage=stage, usual_epochs=_USUAL_EPOCHS)
    return network
