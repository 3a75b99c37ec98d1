"""What became of each row, and the tally for each class."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brinkline.evaluation.results import Radii, Result, Risk, Stored
from brinkline.report.words import class_name


@dataclass(frozen=True)
class Outcome:
    tone: str  # how it is drawn: one of _TONES
    name: str
    meaning: str
    rows: Tensor  # every row has exactly one outcome

    @property
    def count(self) -> int:
        return int(self.rows.sum())


@dataclass(frozen=True)
class Tally:
    name: str
    rows: int
    counts: list[int]  # one for each outcome


_Rule = tuple[str, str, str, Tensor]
_TONES = ("given", "broken", "skipped", "rejected", "open", "proved")
_UNREACHED = ("skipped", "Unfinished", "The run stopped before these rows had their full search.")


def outcomes(result: Stored) -> list[Outcome]:
    """From the worst to the best. The first rule that holds of a row decides it."""
    left, found = torch.ones(len(result), dtype=torch.bool), []
    for tone, name, meaning, holds in _rules(result):
        found.append(Outcome(tone, name, meaning, left & holds))
        left = left & ~holds
    shown = [one for one in found if one.count or one.tone not in ("given", "skipped")]
    return sorted(shown, key=lambda one: _TONES.index(one.tone))


def _rules(result: Stored) -> list[_Rule]:
    every = torch.ones(len(result), dtype=torch.bool)
    unreached = (*_UNREACHED, ~every if result.attacked is None else ~result.attacked)
    checked = "An example within the threat model was checked on the model itself."
    if isinstance(result, Result):
        proved = "No attack within the threat model exists."
        unknown = "No example was found, and there is no proof. A stronger attack may break them."
        return [
            ("given", "Wrong when clean", "The model errs with no attack.", ~result.correct),
            ("broken", "Broken", checked, result.broken),
            *[("proved", "Proved", proved, result.certified)] * (result.proved is not None),
            unreached,
            ("open", "Not broken", unknown, every),
        ]
    if isinstance(result, Radii):
        return [
            unreached,
            ("rejected", "Abstained", "The vote gave no answer.", result.abstained),
            ("given", "Wrong", "The smoothed classifier errs with no attack.", ~result.correct),
            ("proved", "Certified", "The smoothed classifier is right within a radius.", every),
        ]
    if isinstance(result, Risk):
        erred = result.accepted & ~result.right
        return [
            ("given", "No example", "The source gave no example to try.", ~result.tried),
            ("broken", "Wrong, accepted", "A wrong answer got past the rejection.", erred),
            unreached,
            ("rejected", "Rejected", "The model gave no answer on the example.", ~result.accepted),
            ("open", "Right, accepted", "The model answered the example rightly.", every),
        ]
    already = "The clean row already gets the answer that the attack seeks."
    return [
        ("given", "No change needed", already, result.distance == 0),
        ("broken", "Fooled", checked, result.distance.isfinite()),
        unreached,
        ("open", "Not fooled", "No example was found. A stronger attack may find one.", every),
    ]


def tallies(result: Stored, found: list[Outcome]) -> list[Tally]:
    """For the classes that have rows, in their own order."""
    classes, places = result.labels.unique(return_inverse=True)
    columns = [places[one.rows].bincount(minlength=len(classes)) for one in found]
    return [
        Tally(class_name(result, index), sum(counts), counts)
        for index, counts in zip(classes.tolist(), torch.stack(columns, 1).tolist(), strict=True)
    ]


def weakest_first(classes: list[Tally], found: list[Outcome]) -> list[Tally]:
    lost = [place for place, one in enumerate(found) if one.tone in ("given", "broken")]
    return sorted(classes, key=lambda c: (-sum(c.counts[p] for p in lost) / c.rows, -c.rows))
