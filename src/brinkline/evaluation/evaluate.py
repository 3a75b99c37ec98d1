"""`evaluate`: accuracy under the strongest attack that the budget buys."""

from typing import Any, Unpack

from brinkline.core.errors import InputError
from brinkline.evaluation.bracket import Bracket
from brinkline.evaluation.effort import read_effort
from brinkline.evaluation.preparing.setting import Common, open_setting
from brinkline.evaluation.proving import PLANS
from brinkline.evaluation.results import Result
from brinkline.evaluation.running.run import entry_point
from brinkline.evaluation.running.solving import solve


@entry_point
def evaluate(
    model: Any,
    data: Any,
    *,
    norm: str = "linf",
    eps: Any,
    effort: str = "standard",
    prove: bool = True,
    **options: Unpack[Common],
) -> Result:
    """Attack every row within `eps`, count what is left standing, and prove what can be proved.

    `model` is a torch module, a scikit-learn classifier, a function that returns scores or labels,
    or a MODEL as on the command line. `data` is a pair (x, y), a Dataset, a DataLoader or a path.
    `effort` is "quick", "standard" or "thorough". `prove=False` only attacks.
    """
    read_effort(effort)
    if eps is None:
        raise InputError("evaluate needs a radius: give eps= (--eps)")
    with open_setting(model, data, norm, eps, **options) as setting:
        effort = effort.lower()
        work = Bracket(setting, effort, PLANS[effort] if prove else None)
        return Result(
            **work.fields(solve(setting, work.attack_first, effort=effort, prove=bool(prove)))
        )
