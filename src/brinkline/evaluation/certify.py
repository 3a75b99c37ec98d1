"""`certify`: prove as many rows as the time allows."""

from dataclasses import replace
from numbers import Real
from typing import Any, Unpack

from brinkline.core.errors import InputError
from brinkline.evaluation.bracket import Bracket
from brinkline.evaluation.preparing.setting import Common, open_setting
from brinkline.evaluation.results import Proofs
from brinkline.evaluation.running.run import entry_point
from brinkline.evaluation.running.solving import solve
from brinkline.proofs.plan import Method, Plan

METHODS = {each.name.lower(): each for each in Method if Method.NONE < each <= Method.BRANCHING}
# A row may take seconds here, so progress is shown and kept in smaller parts.
_PART_ROWS, _MOST_PARTS = 32, 32


@entry_point
def certify(
    model: Any,
    data: Any,
    *,
    norm: str = "linf",
    eps: Any,
    seconds: float = 10,
    method: str = "branching",
    **options: Unpack[Common],
) -> Proofs:
    """Prove that no change within `eps` fools the model, with at most `seconds` for each row.

    `method` is the strongest to try: "intervals", "crown", "slopes", "cuts" or "branching". Rows
    that CROWN leaves open get a quick attack, so that no time goes to those that it breaks.
    Where no proof applies, `certified_accuracy` is None and a "no-proof" finding says why.
    """
    if eps is None:
        raise InputError("certify needs a radius: give eps= (--eps)")
    if not isinstance(seconds, Real) or not float(seconds) > 0:
        raise InputError(f"seconds is each row's time limit, and must be above zero: {seconds!r}")
    name = str(method).lower()
    if name not in METHODS:
        raise InputError(f"unknown proof method {method!r}; choose from {', '.join(METHODS)}")
    with open_setting(model, data, norm, eps, **options) as setting:
        work = Bracket(setting, "quick", Plan(METHODS[name], float(seconds)))
        if work.proves and METHODS[name] >= Method.CUTS:
            setting.split_finer(_PART_ROWS, _MOST_PARTS)
        fields = work.fields(solve(setting, work.prove_first, seconds=seconds, method=name))
    # Without the figure that was asked for, the result must pass no gate, however low.
    fields["findings"] = [
        replace(found, casts_doubt=True) if found.kind == "no-proof" else found
        for found in fields["findings"]
    ]
    return Proofs(**fields)
