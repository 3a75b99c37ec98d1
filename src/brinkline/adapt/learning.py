"""Replace a remedy's rough bridges, and fill its gaps, with learned stand-ins."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from brinkline.adapt.picking import pick_between
from brinkline.adapt.remedy import Bridge, Remedy
from brinkline.adapt.stand_ins import Family, Fit, dense_family, local_families
from brinkline.adapt.watching import Place
from brinkline.inputs.borrowing import own_process_state

_LEAST_FIT = 0.4  # a cosine between a step's changes and its stand-in's
_SAMPLES_PER_WEIGHT = 1.3
_LEAST_BATCHES = 2

Families = Callable[[Tensor, Tensor], Iterator[Family]]
Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Lesson:
    families: Families
    below: float  # only steps whose bridge has a lower fit than this are learned
    most_steps: int
    batch_rows: int


# A dense fit takes thousands of passes, so it is the last resort.
LESSONS = (Lesson(local_families, 0.95, 32, 16), Lesson(dense_family, 0.6, 2, 128))


def with_stand_ins(
    remedy: Remedy, gaps: dict[Place, list[Place]], batches: Iterator[Tensor], lesson: Lesson
) -> Remedy:
    """`gaps` names the possible sources of tensors that have no bridge.

    `batches` are the same rows again and again, each time with other noise.
    """
    open_ = {place: sources for place, sources in gaps.items() if place not in remedy.bridges}
    rough = {p: [b.source] for p, b in remedy.bridges.items() if b.fit < lesson.below}
    wanted = list((open_ | rough).items())[: lesson.most_steps]
    links = [(source, place) for place, sources in wanted for source in sources]
    if not links:
        return remedy
    changes = _changes(remedy, {place for link in links for place in link}, batches)
    unseen = next(changes)
    bridges = dict(remedy.bridges)
    links = [link for link in links if unseen.keys() >= set(link)]
    for source, place in links:
        if pick := pick_between(unseen[source][0], unseen[place][0]):
            bridges[place] = Bridge(source, pick, fit=1)
    fits = [
        (source, place, Fit(family))
        for source, place in links
        if place not in bridges or bridges[place].fit < 1
        for family in lesson.families(unseen[source][0], unseen[place][0])
    ]
    next(changes)  # shares a batch with the unseen pair
    hungry, rounds = fits, 0
    while hungry:
        pairs, rounds = next(changes), rounds + 1
        if not pairs.keys() >= unseen.keys():  # the model took another path
            return remedy
        for source, place, fit in hungry:
            fit.add(pairs[source], pairs[place])
        if rounds >= _LEAST_BATCHES:
            hungry = [f for f in hungry if f[2].samples < _SAMPLES_PER_WEIGHT * f[2].family.width]
    for source, place, fit in fits:
        stand_in, cosine = fit.solve(unseen[source], unseen[place])
        held = bridges[place].fit if place in bridges else _LEAST_FIT
        if 1 - cosine < 0.8 * (1 - held):
            bridges[place] = Bridge(source, stand_in, cosine)
    return replace(remedy, bridges=bridges)


def _changes(
    remedy: Remedy, places: set[Place], batches: Iterator[Tensor]
) -> Iterator[dict[Place, Pair]]:
    def values_on(x: Tensor) -> dict[Place, Tensor]:
        values = {}

        def keep(place: Place, tensor: Tensor) -> Tensor:
            if place in places:
                values[place] = tensor.detach().to(torch.float32, copy=True)
            return tensor

        # A random model makes the same draws every time.
        with own_process_state(0), torch.enable_grad():
            remedy.watched(x.clone().requires_grad_().clone(), keep)
        return values

    before = values_on(next(batches))
    for x in batches:
        after = values_on(x)
        yield {place: (before[place], after[place]) for place in before.keys() & after.keys()}
        before = after
