"""The ensemble of specialists (Abbasi and Gagné 2017; Abbasi et al. 2020)."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.defences.members import InTurn
from brinkline.inputs.rejection import class_odds, read_threshold

_LEAST_THRESHOLD = 0.5  # no disagreement is more confident
_CACHED_VALUES, _LEAST_ROWS = 1 << 18, 16


def class_subsets(fooling: Tensor, coverage: float = 0.8) -> list[list[int]]:
    """The classes that each member knows. The last member is the generalist.

    Row i of `fooling` says how often class i is fooled into each other class. Its likeliest
    classes, up to `coverage` of the row, are one specialist's, and the rest are another's.
    """
    everything = frozenset(range(len(fooling)))
    subsets: dict[frozenset[int], None] = {}
    for row in fooling.double().clone().fill_diagonal_(0):
        if row.any():
            shares, order = (row / row.sum()).sort(descending=True, stable=True)
            count = int((shares.cumsum(0) < coverage - 1e-6).sum()) + 1
            likeliest = frozenset(order[:count].tolist())
            subsets |= dict.fromkeys([likeliest, everything - likeliest])
    return [sorted(subset) for subset in (*subsets, everything)]


def vote(logits: Tensor, knows: Tensor) -> Tensor:
    """Class probabilities from logits shaped (rows, members, classes).

    Where a class has the vote of every member that knows it, those members are averaged.
    Otherwise all are. `knows` is bool, shaped (members, classes).
    """
    logits = logits.masked_fill(~knows, -torch.inf)
    votes = F.one_hot(logits.argmax(2), knows.shape[1]).sum(1)
    agreed = votes == knows.sum(0)
    voters = (agreed[:, None] & knows).any(2) | ~agreed.any(1, keepdim=True)
    return (logits.softmax(2) * voters[..., None]).sum(1) / voters.sum(1, keepdim=True)


class Specialists(nn.Module):
    """Answers where the members agree with at least `threshold`, and otherwise rejects.

    `members` is a list of nets, or one module that returns (rows, members, classes). Each member
    gives logits for all classes, of which only those in its subset count.
    """

    reject_class = -1
    knows: Tensor
    fooling: Tensor  # the matrix that the subsets came from, if the recipe made them

    def __init__(
        self,
        members: Sequence[nn.Module] | nn.Module,
        subsets: Sequence[Sequence[int]],
        threshold: float = 0.5,
    ) -> None:
        super().__init__()
        self.subsets, self.threshold = [list(s) for s in subsets], check_threshold(threshold)
        knows = _membership(self.subsets)
        if isinstance(members, Sequence | nn.ModuleList):
            if len(members) != len(knows):
                raise InputError(f"there are {len(members)} members for {len(knows)} subsets")
            members = InTurn(members)
        self.members = members
        device, classes = next(members.parameters(), knows).device, knows.shape[1]
        self.register_buffer("knows", knows.to(device), persistent=False)
        self.register_buffer("fooling", torch.zeros(classes, classes, device=device))

    def probabilities(self, x: Tensor) -> Tensor:
        """The vote, before any rejection."""
        return vote(self._logits(x), self.knows)

    def forward(self, x: Tensor) -> Tensor:
        """A score for each class, and zero for "no answer". The largest is the vote's verdict.

        The vote itself is flat wherever members are sure and jumps where they agree, which would
        hide its weakness from every gradient attack. These scores do neither. A class's is the
        narrowest margin by which it is accepted, or else minus all that it falls short by.
        """
        unknown = ~self.knows
        logits = self._logits(x).masked_fill(unknown, -torch.inf)
        best, second = logits.topk(2).values.unsqueeze(3).unbind(2)
        leads = (logits - torch.where(logits == best, second, best)).masked_fill(unknown, torch.inf)
        # The mean probability of each class, and of all others, among the members that know it.
        odds = class_odds(logits.flatten(0, 1)).view_as(logits)
        given, withheld = (
            F.logsigmoid(side).masked_fill(unknown, -torch.inf).logsumexp(1)
            for side in (odds, -odds)
        )
        surplus = given - withheld - math.log(self.threshold / (1 - self.threshold))
        margins = torch.cat([leads, surplus[:, None]], 1)
        short = margins.signbit()
        scores = torch.where(short.any(1), margins.masked_fill(~short, 0).sum(1), margins.amin(1))
        return F.pad(scores, (0, 1))

    def _logits(self, x: Tensor) -> Tensor:
        # One wide net outgrows a processor's cache on a large batch. Attacks size their own.
        whole = isinstance(self.members, InTurn) or x.requires_grad or not x.is_cpu
        rows = _CACHED_VALUES // (math.prod(x.shape[1:]) * len(self.knows))
        parts = [x] if whole else x.split(max(rows, _LEAST_ROWS))
        return torch.cat([self.members(part) for part in parts])

    def extra_repr(self) -> str:
        return f"members={len(self.subsets)}, threshold={self.threshold}"


def check_threshold(threshold: float) -> float:
    if read_threshold(threshold) < _LEAST_THRESHOLD:
        raise InputError(
            f"the specialists' threshold must be at least {_LEAST_THRESHOLD}, not {threshold!r}: "
            "a lower one would accept members that disagree"
        )
    return float(threshold)


def _membership(subsets: list[list[int]]) -> Tensor:
    classes = frozenset(range(len(subsets[-1]) if subsets else 0))
    sets = [frozenset(subset) for subset in subsets]
    specialists = set(sets[:-1])
    paired = all(s and s < classes and classes - s in specialists for s in specialists)
    if len(classes) < 2 or sets[-1] != classes or len(set(sets)) < len(sets) or not paired:
        raise InputError(
            "the subsets must be distinct, each with its complement among them, and end with the "
            "generalist's, which lists all classes from 0"
        )
    return torch.tensor([[k in subset for k in range(len(classes))] for subset in sets])
