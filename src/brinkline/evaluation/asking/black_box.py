"""Attack a model that is only asked, so that no row spends more than its budget of queries."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from brinkline.attacks.queries.combined import best_queries
from brinkline.attacks.queries.oracle import Oracle, Pool
from brinkline.core.findings import Finding
from brinkline.core.judge import Judge
from brinkline.core.model import Model, OutOfTime
from brinkline.core.rows import indices, spread
from brinkline.evaluation.effort import read_effort
from brinkline.evaluation.preparing.setting import Setting
from brinkline.inputs.probes import is_remote

_POOL_ROWS = 64
_MOST_VOTES, _QUERIES_PER_VOTE = 41, 25


def attack_part(setting: Setting, judge: Judge, effort: str) -> tuple[Tensor, Tensor]:
    """Each row's chance of a right answer, clean and under attack."""
    queries, problem = budget(setting, effort), judge.problem
    left = allowance(setting, queries)
    # A random model's chances are measured on fresh draws, since the judge's picked the winners.
    left -= _votes(setting, left) * setting.is_random
    scores, oracle = ask_only(setting, judge, left, best_queries)
    if setting.is_random:
        clean = scores.nan_to_num().gather(1, problem.goal.label[:, None]).squeeze(1)
        robust = clean.minimum(_chance_under_attack(oracle, clean))
    else:
        clean = judge.clean_answer == problem.goal.label
        robust = clean & ~judge.success
    setting.findings.append(weaker_evidence(setting, queries, bool((robust > 0.5).any())))
    return clean.float(), robust.float()


def _chance_under_attack(oracle: Oracle, clean: Tensor) -> Tensor:
    """A point that fools less than half of the draws is no break, but it lowers the chance."""
    problem, judge, rows = oracle.problem, oracle.judge, oracle.judge.standing()
    points = oracle.points(rows, oracle.best[rows, None])
    judge.adversarial[rows] = problem.threat.admit(problem.x[rows], points)
    chance, moved = clean.clone(), indices((judge.adversarial != problem.x).flatten(1).any(1))
    if len(moved):
        votes = problem.model.scores(judge.adversarial[moved]).nan_to_num()
        chance[moved] = 1 - (votes * problem.goal.wanted[moved]).sum(1).to(chance)
    return chance


def budget(setting: Setting, effort: str) -> int:
    return setting.options.get("queries") or read_effort(effort).queries


def allowance(setting: Setting, queries: int) -> int:
    """What each row has left, once it has paid its share of the set-up."""
    return queries - math.ceil(setting.set_up_queries / len(setting.whole))


def ask_only(
    setting: Setting, judge: Judge, queries: int, search: Callable[[Oracle], None]
) -> tuple[Tensor, Oracle]:
    """Judge the clean rows and run `search`, on `queries` a row for both.

    Returns the clean rows' scores, and what the search left behind.
    """
    verdicts = _verdicts(setting, queries)
    judge.problem = replace(judge.problem, model=verdicts)
    try:
        scores = judge.submit_clean()
        oracle = _oracle_for(setting, judge, queries - verdicts.draws)
        if oracle.radius and oracle.unit.any():
            search(oracle)
    except OutOfTime:
        if is_remote(setting.network):
            setting.network.keep_answers()  # type: ignore[attr-defined]
        raise
    return scores, oracle


def _oracle_for(setting: Setting, judge: Judge, queries: int) -> Oracle:
    oracle = Oracle(judge, queries, judge.problem.surrogate)
    if len(judge.problem) < len(setting.whole):
        # Where the data is sorted by class, a part may hold no row to start from.
        own, others = oracle.pool, setting.part(spread(setting.whole.all_rows(), _POOL_ROWS))
        oracle.pool = Pool(
            torch.cat([own.x, others.x]), torch.cat([own.classes, others.goal.label])
        )
    if setting.given is not None and setting.given.model.differentiable:
        oracle.sources = [setting.given.model]
    return oracle


def weaker_evidence(setting: Setting, queries: int, casts_doubt: bool) -> Finding:
    told = "scores" if setting.access == "scores" else "only labels"
    message = (
        f"The model gave {told}, and no gradients, for at most {queries:,} queries a row. A query "
        "attack is weaker evidence than one with gradients: every example is real, but more "
        "queries, or the model itself, may find more and smaller ones."
    )
    if setting.is_random:
        message += " Its answers are random, so each example was put to a vote of fresh draws."
    return Finding("query-attack", message, casts_doubt)


def _votes(setting: Setting, queries: int) -> int:
    return min(queries // _QUERIES_PER_VOTE | 1, _MOST_VOTES) if setting.is_random else 1


def _verdicts(setting: Setting, queries: int) -> Model:
    """The user's model, or a vote of a fixed size, so that its price is known in advance."""
    single, votes = setting.single_draw, _votes(setting, queries)

    def shares(x: Tensor) -> Tensor:
        scores = torch.stack([single.forward(x) for _ in range(votes)])
        answers = F.one_hot(scores.argmax(2), scores.shape[2]).to(scores)
        return answers.masked_fill_(scores.isnan(), torch.nan).mean(0)

    return replace(single, forward=shares, draws=votes, votes=True) if setting.is_random else single
