"""Measurements that explain where the tables differ from the paper's."""

from collections.abc import Iterator
from functools import partial

import torch
from cw_tables import Line, mean
from cw_trials import Subject
from torch import Tensor

from brinkline.core.goal import Goal

_STARTS = 6


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(1, keepdim=True)


def _duel(target: int, logits: Tensor) -> Tensor:
    """Two logits: the highest but the target's, then the target's."""
    others = logits.index_fill(1, torch.tensor(target), -torch.inf)
    return torch.stack([others.amax(1), logits[:, target]], 1)


def jsma_z(*cases: tuple[Subject, int]) -> Iterator[Line]:
    """JSMA-Z on forms of a network that give the same answers. A case is a subject and its rows."""
    yield (
        "Network",
        "Values",
        "Pixels",
        "Values, logits centred",
        "Values, against the leader alone",
    )
    for subject, rows in cases:
        yield subject.title, *map(mean, _jsma_z_counts(subject, rows))


def _jsma_z_counts(subject: Subject, rows: int) -> Iterator[Tensor]:
    (x, y), options = subject.rows(rows), {"variant": "z", "gamma": 1}
    plain = subject.attack((x, y), "jsma", targets="average", **options)
    yield plain.distance
    pixels = (plain.adversarial != x).any(1).flatten(1).sum(1)
    yield torch.where(plain.success, pixels, torch.inf)
    centred = subject.followed_by("centred", _centred)
    yield centred.attack((x, y), "jsma", targets="average", **options).distance
    duels = []
    for target in plain.targets.unique().tolist():
        chosen = x[plain.targets == target]
        data = (chosen, torch.zeros(len(chosen), dtype=torch.long))
        duel = subject.followed_by(f"duel-{target}", partial(_duel, target))
        duels.append(duel.attack(data, "jsma", targets=1, **options).distance)
    yield torch.cat(duels)


def largest_leads(subject: Subject, steps: int) -> Iterator[Line]:
    """The most confidence that Adam finds for each class, from noise and with any image allowed."""
    targets = torch.arange(10).repeat(_STARTS)
    goal, generator = Goal.reach(targets, targets, 10), torch.Generator().manual_seed(0)
    images = torch.rand(len(targets), *subject.test[0].shape[1:], generator=generator)
    optimiser, best = torch.optim.Adam([images.requires_grad_()]), torch.zeros(len(targets))
    for step in range(steps):
        margin = goal.margin(subject.network(images))
        best = best.maximum(-margin.detach())
        (images.grad,) = torch.autograd.grad(margin.sum(), images)
        optimiser.param_groups[0]["lr"] = 0.5 * (1 - step / steps)
        optimiser.step()
        images.detach().clamp_(0, 1)
    yield "Class", *map(str, range(10))
    yield "Lead", *(f"{lead:.1f}" for lead in best.view(_STARTS, 10).amax(0))
