"""A result as one plain sentence, with its caveats and headline figures."""

import math
from dataclasses import dataclass

from brinkline.evaluation.results import Distances, Found, Radii, Result, Risk, Stored
from brinkline.report import words
from brinkline.report.smoothing import smoothing_scope, smoothing_statement
from brinkline.report.words import amount, counted, percent


@dataclass(frozen=True)
class Figure:
    name: str
    value: str
    note: str


def verdict(result: Stored) -> str:
    """Doubt comes before the figure, so that the sentence cannot be quoted without it."""
    if not result.finished:
        return f"This run is unfinished. So far, {statement(result)}."
    if not result.trustworthy:
        return f"This figure cannot be trusted: {statement(result)}."
    text = statement(result)
    return f"{text[0].upper()}{text[1:]}."


def statement(result: Stored) -> str:
    rows = counted(len(result))
    if isinstance(result, Result):
        is_plain = len(result) == 1 and result.robust_accuracy in (0, 1) and result.correct.all()
        return _single(result) if is_plain else _bracket(result)
    if isinstance(result, Radii):
        return smoothing_statement(result)
    if isinstance(result, Risk):
        return (
            f"the model accepts a wrong answer on {percent(result.adversarial_risk)} of "
            f"{counted(int(result.tried.sum()), 'attacked row')}, and errs or needlessly rejects "
            f"on {percent(result.clean_risk)} of clean ones"
        )
    if len(result) == 1:
        return _single(result)
    if isinstance(result, Distances) and 0 < result.median < math.inf:
        size = f"{amount(result.median)} in {words.norm_name(result)}"
        return f"a change of at most {size} fools the model on half of {rows}"
    fooled, unchanged = int(result.distance.isfinite().sum()), int((result.distance == 0).sum())
    unaided = f", {unchanged:,} of them with no change at all" if unchanged else ""
    method = result.details["settings"].get("method")
    attack = f"the {method} attack" if method else "the search"
    return f"{attack} fooled the model on {fooled:,} of {rows}{unaided}"


def _bracket(result: Result) -> str:
    low, high = result.certified_accuracy, result.robust_accuracy
    share = f"at most {percent(high)}" if high else "none"
    if low:
        share = f"between {percent(low)} and {percent(high)}"
        share = f"exactly {percent(high)}" if low == high else share
    threat = result.details["threat"]
    feat = "stays right" if threat.get("reject") is None else "stays right or rejects"
    if threat["targeted"]:
        feat = "keeps a right answer from becoming the target class"
    return (
        f"under attack the model {feat} on {share} of {counted(len(result))}, against "
        f"{percent(result.clean_accuracy)} right when clean"
    )


def _single(result: Stored) -> str:
    size = float(result.distance[0])
    if isinstance(result, Result) and result.certified_accuracy:
        return "it is proved that no allowed change fools the model"
    if size == math.inf:
        return "no change was found that fools the model, though one may exist"
    if size == 0:
        return "the model is fooled with no change at all"
    change = f"a change of {words.size_in_words(size)} in {words.norm_name(result)}"
    if (answers := words.answers(result, 0)) is None:
        return f"{change} fools the model"
    return "{} turns the model's answer from “{}” to “{}”".format(change, *answers)


def scope(result: Stored) -> str:
    """What the attacker was allowed, in words that need no norm."""
    if isinstance(result, Radii):
        return smoothing_scope(result)
    threat = result.details["threat"]
    eps, norm = threat["eps"], threat["norm"]
    if eps is None:
        allowed = f"Changes are measured in {words.norm_name(result)}, with no limit on their size."
    elif isinstance(eps, list):
        allowed = f"Each feature has a radius of its own, in {words.norm_name(result)}."
    else:
        size = words.size_in_words(eps)
        allowed = "An attacker may " + {
            "linf": f"move every input value by up to {size} (Linf).",
            "l0": f"change up to {size} of the input values freely (L0).",
            "l0-pixels": f"change up to {size} of the pixels freely (L0).",
        }.get(norm, f"make any change of length up to {size} ({words.norm_name(result)}).")
    if limits := words.restrictions(result):
        allowed += f" Further limits: {', '.join(limits)}."
    goal = "Only the target class counts." if threat["targeted"] else "Any wrong class counts."
    access = f" The attacks saw {words.access_in_words(result)}." * words.is_by_queries(result)
    return f"{allowed} {goal}{access}"


def figures(result: Stored) -> list[Figure]:
    if isinstance(result, Result):
        return _accuracies(result)
    if isinstance(result, Radii):
        return [
            Figure("Smoothed accuracy", percent(result.accuracy_at(0)), "With no attack"),
            Figure("Abstains", percent(result.abstention_rate), "The vote was too close"),
            Figure("Mean radius", amount(result.mean_radius), "In L2, of the smoothed classifier"),
        ]
    if isinstance(result, Risk):
        return [
            Figure("Clean risk", percent(result.clean_risk), "E_D: errors and needless rejections"),
            Figure("Adversarial risk", percent(result.adversarial_risk), "E_A: errors accepted"),
            Figure("Rejected", percent(result.rejection_rate), "Of the examples"),
        ]
    return _changes(result) if isinstance(result, Found) else []


def _accuracies(result: Result) -> list[Figure]:
    low, high = result.robust_interval
    interval = f"An upper bound. 95% interval for the sample: {percent(low)} to {percent(high)}"
    if result.kind == "certify":
        interval = "An upper bound, from a quick attack only"
    proved = Figure("Proved", "none", "No proof was tried, or none applies")
    if result.certified_accuracy is not None:
        how = words.proofs_in_words(result)
        note = f"A lower bound: {how}" if how else "A lower bound"
        proved = Figure("Proved", percent(result.certified_accuracy), note)
    return [
        Figure("Clean accuracy", percent(result.clean_accuracy), "With no attack"),
        Figure("Under attack", percent(result.robust_accuracy), interval),
        proved,
    ]


def _exact(result: Distances) -> str:
    count = 0 if result.exact is None else int(result.exact.sum())
    return f". Exact for {counted(count)}" if count else ""


def _changes(result: Found) -> list[Figure]:
    norm, sizes = words.norm_name(result), result.distance[result.success & (result.distance > 0)]
    found = [Figure("Fooled", percent(result.success_rate), "By checked examples")]
    if isinstance(result, Distances):
        median = amount(result.median) if math.isfinite(result.median) else "not found"
        found.insert(0, Figure("Clean accuracy", percent(result.accuracy_at(-1)), "With no attack"))
        found.append(Figure("Median change", median, f"In {norm}, over all rows{_exact(result)}"))
    elif len(sizes):
        mean, largest = (words.size_in_words(float(v)) for v in (sizes.mean(), sizes.max()))
        found.append(Figure("Mean change", mean, f"In {norm}, over the rows that were changed"))
        found.append(Figure("Largest change", largest, f"In {norm}"))
    return found
