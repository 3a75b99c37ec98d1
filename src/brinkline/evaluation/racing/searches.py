"""The searches that take turns in a race, as its widening shapes them."""

from collections.abc import Callable
from typing import Any

from brinkline.attacks.descent import Descent
from brinkline.attacks.square import SQUARE_RULES
from brinkline.core.norms import EUCLIDEAN, Norm
from brinkline.search.rule import Rule

# From the number of steps, the norm, and the widening: 0 on a smooth loss and 1 on a rugged one.
Maker = Callable[[int, Norm, float], Rule[Any]]

PILOT = Descent(20, lengths=(2, 2), softnesses=(0.2, 0.8))


def restart(steps: int, norm: Norm, widening: float) -> Descent:
    if widening == 0:
        return Descent(steps, lengths=(2, 4), softnesses=(0.1, 0.4), momentum=0.1)
    return Descent(
        steps,
        lengths=(1, 2.4),
        softnesses=(0.2, 1.2 if norm is EUCLIDEAN else 0.7),
        momentum=0.1,
        most_inflation=1.2 if norm is EUCLIDEAN else 0,
        gives_up_from=steps // 2,
    )


def polish(steps: int, norm: Norm, widening: float) -> Descent:
    if widening < 0.5:
        # A little softness averages over the kinks on which a plain gradient zigzags.
        return Descent(min(steps, 40), lengths=(1, 1), softnesses=(0.05, 0.2), momentum=0.4)
    # Long steps from a good point hop to the optima around it.
    return Descent(steps, lengths=(1.2, 2.4), softnesses=(0.1, 0.35), momentum=0)


def square(queries: int, norm: Norm, widening: float) -> Rule[Any]:
    return SQUARE_RULES[norm](queries, first_share=0.03)
