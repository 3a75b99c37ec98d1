"""Several query attacks on one budget, chosen by the norm, the rows and what the model tells."""

import math
from functools import partial

import torch
from torch import Tensor

from brinkline.attacks.queries import starts
from brinkline.attacks.queries.directions import image_axes
from brinkline.attacks.queries.evolution import FEW_VALUES, evolve
from brinkline.attacks.queries.lines import bisect, farthest
from brinkline.attacks.queries.mutation import climb, prune
from brinkline.attacks.queries.oracle import Oracle
from brinkline.attacks.queries.spsa import estimate_and_descend
from brinkline.attacks.queries.transfer import approach, transfer
from brinkline.attacks.square import square
from brinkline.core.judge import Judge
from brinkline.core.model import Model

_TRANSFERS, _BISECTIONS = 6, 10
_QUERIES_PER_VALUE = 12  # after which a fresh start gains more than a longer search


def query_attack(judge: Judge, *, queries: int = 5000, model: Model | None = None) -> None:
    """Within the radius, or with none for the smallest change. `model` is what the searches ask."""
    best_queries(Oracle(judge, queries, model))


def best_queries(oracle: Oracle) -> None:
    if oracle.sources and oracle.has_radius:
        with oracle.stage("transfer"):
            tries = min(_TRANSFERS, math.ceil(int(oracle.spare().max()) / 4))
            transfer(oracle, oracle.sources, tries)
    starts.find_starts(oracle)
    if oracle.sources:
        with oracle.stage("transfer", 0.2):
            approach(oracle, oracle.sources, _TRANSFERS)
    if oracle.has_radius and oracle.has_scores:
        _within_the_ball(oracle)
    if oracle.free_values < FEW_VALUES:
        _on_a_table(oracle)
    elif oracle.norm.sparse:
        with oracle.stage("evolution", 0.5):
            _evolve(oracle, *_best(oracle))
        with oracle.stage("pruning"):
            prune(oracle)
    else:
        with oracle.stage("evolution"):
            _evolve(oracle, *_best(oracle))
    # What is left belongs to rows with no start at all.
    with oracle.stage("random search"):
        if oracle.has_radius:
            climb(oracle)


def paid_square(oracle: Oracle, *, first_share: float = 0.8, give_up: bool = False) -> None:
    with oracle.stage("square"):
        _square(oracle, first_share, give_up)


def _square(oracle: Oracle, first_share: float, give_up: bool = False) -> None:
    """Square runs in the common loop, so its queries are paid for in advance."""
    rows = oracle.judge.standing()
    queries = int(oracle.spare()[rows].min()) if len(rows) else 0
    if oracle.judge.price > 1 or oracle.problem.threat.levels is not None:
        queries = queries * 3 // 4  # the judge will refuse some points, and must be paid for them
    if queries > give_up:
        oracle.left[rows] -= queries
        square(oracle.judge, queries=queries - give_up, first_share=first_share, give_up=give_up)


def _within_the_ball(oracle: Oracle) -> None:
    is_image = image_axes(oracle.shape) is not None
    if not oracle.norm.sparse:
        with oracle.stage("spsa", 0.3):
            estimate_and_descend(oracle, 16, 0.3, 0.5, is_smooth=True)
    if is_image and not oracle.norm.sparse:
        with oracle.stage("square", 0.8):
            _square(oracle, 0.3)
    else:
        with oracle.stage("random search", 0.5):
            climb(oracle)


def _on_a_table(oracle: Oracle) -> None:
    """A search in few values soon ends in a local optimum, of which a forest has many."""
    length = max(_QUERIES_PER_VALUE * oracle.free_values, 60)
    turns = max(int(oracle.spare().max()) // (3 * length), 1)
    for turn in range(turns):
        thirds = 3 * (turns - turn)
        with oracle.stage("evolution", 1 / thirds):
            _evolve(oracle, *(starts.another(oracle, turn // 2 + 1) if turn % 2 else _best(oracle)))
        if oracle.has_scores or oracle.has_radius:
            with oracle.stage("random search", (1 if oracle.has_scores else 0.4) / (thirds - 1)):
                climb(oracle)
        with oracle.stage("pruning", 1 / (thirds - 2) if oracle.has_scores else 2 / (thirds - 1)):
            starts.from_other_rows(oracle, min(8, length // 20))
            prune(oracle)


def _best(oracle: Oracle) -> tuple[Tensor, Tensor]:
    rows = oracle.started()
    return rows, oracle.best[rows]


def _evolve(oracle: Oracle, rows: Tensor, start: Tensor) -> None:
    if len(rows) == 0:
        return
    pull = evolve(oracle, rows, start, held=_BISECTIONS * oracle.norm.sparse)
    if oracle.norm.sparse:
        # The direction in L2 is the boundary's normal, which says what is worth changing.
        path = partial(farthest, oracle, rows, pull)
        bisect(oracle, rows, path, torch.zeros_like(pull[:, 0]), oracle.size[rows], _BISECTIONS)
