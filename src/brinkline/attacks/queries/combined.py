"""Several query attacks on one budget, chosen by the norm, the rows and what the model tells."""

import math
from functools import partial

import torch
from torch import Tensor

from brinkline.attacks.queries import starts
from brinkline.attacks.queries.evolution import FEW_VALUES, evolve
from brinkline.attacks.queries.images import image_axes
from brinkline.attacks.queries.lines import bisect, farthest
from brinkline.attacks.queries.mutation import climb, prune
from brinkline.attacks.queries.oracle import Oracle
from brinkline.attacks.queries.slopes import follow_slopes
from brinkline.attacks.queries.square import try_windows
from brinkline.attacks.queries.transfer import approach, transfer
from brinkline.core.judge import Judge
from brinkline.core.norms import EUCLIDEAN, LINF

_TRANSFERS, _BISECTIONS = 6, 10
_QUERIES_PER_VALUE = 12  # after which a fresh start gains more than a longer search


def query_attack(judge: Judge, *, queries: int) -> None:
    """Within the radius, or with none for the smallest change."""
    best_queries(Oracle(judge, queries))


def best_queries(oracle: Oracle) -> None:
    oracle.stops_early &= not oracle.is_random
    if oracle.sources and oracle.has_radius:
        with oracle.stage("transfer"):
            tries = min(_TRANSFERS, math.ceil(int(oracle.spare().max()) / 4))
            transfer(oracle, oracle.sources, tries)
    starts.find_starts(oracle)
    if oracle.sources:
        with oracle.stage("transfer", 0.2):
            approach(oracle, oracle.sources, _TRANSFERS)
    if oracle.is_random:
        _through_noise(oracle)
        return
    if oracle.has_scores:
        _downhill(oracle)
    if oracle.free_values < FEW_VALUES:
        _on_a_table(oracle)
    else:
        with oracle.stage("evolution", 0.5 if oracle.norm.sparse else 1):
            _evolve(oracle, *_best(oracle))
        if oracle.norm.sparse:
            with oracle.stage("pruning"):
                prune(oracle)
    if oracle.has_radius:
        # What is left belongs to rows with no start at all.
        with oracle.stage("random search"):
            climb(oracle)


def _downhill(oracle: Oracle) -> None:
    """Scores show the way from the clean row too, so that these searches need no start."""
    if not oracle.has_radius:
        with oracle.stage("random search", 0.4):
            climb(oracle, until_started=True)
        return
    if oracle.norm.sparse:
        with oracle.stage("random search", 0.5):
            climb(oracle)
        return
    is_linf, start = oracle.norm is LINF, None
    if is_linf:
        with oracle.stage("slopes"):
            start = follow_slopes(oracle)
    if image_axes(oracle.shape) is None and (start is None or oracle.free_values < FEW_VALUES):
        with oracle.stage("random search", 0.15):
            climb(oracle)
    else:
        with oracle.stage("square", 0.6 if is_linf else 0.15):
            try_windows(oracle, start, 0.3)


def _through_noise(oracle: Oracle) -> None:
    """A lucky draw says little, so only the direction that all the answers add up to counts.

    The first point that fools half of the draws is not the worst one either, so no row stops.
    """
    with oracle.stage("evolution"):
        rows, start = _best(oracle)
        if len(rows) == 0:
            return
        oracle.size[rows] = torch.inf
        pull = evolve(oracle, rows, start)
        if oracle.has_radius:
            radius = torch.full_like(pull[:, 0], oracle.radius)
            oracle.best[rows] = farthest(oracle, rows, pull, radius)
            oracle.judge.submit(rows, oracle.points(rows, oracle.best[rows, None]))


def _on_a_table(oracle: Oracle) -> None:
    """A search in few values soon ends in a local optimum, of which a forest has many."""
    length = max(_QUERIES_PER_VALUE * oracle.free_values, 60)
    turns, polishes = max(int(oracle.spare().max()) // (3 * length), 1), oracle.norm is EUCLIDEAN
    for turn in range(turns):
        thirds = 3 * (turns - turn) + polishes
        with oracle.stage("evolution", 1 / thirds):
            _evolve(oracle, *(starts.another(oracle, turn // 2 + 1) if turn % 2 else _best(oracle)))
        if oracle.has_scores or oracle.has_radius:
            with oracle.stage("random search", (1 if oracle.has_scores else 0.4) / (thirds - 1)):
                climb(oracle)
        with oracle.stage("pruning", 1 / (thirds - 2) if oracle.has_scores else 2 / (thirds - 1)):
            starts.from_other_rows(oracle, min(8, length // 20))
            prune(oracle)
    with oracle.stage("evolution"):
        if polishes and len(rows := oracle.started()):
            evolve(oracle, rows, oracle.best[rows], is_fine=True)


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
