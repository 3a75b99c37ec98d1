"""`warning_signs`: whether plain PGD shows the five signs of masked gradients."""

from typing import Any, Unpack

from brinkline.core.errors import InputError
from brinkline.core.rows import indices, spread
from brinkline.evaluation.effort import read_effort
from brinkline.evaluation.masking.signs import Sign, Signs, TextbookPgd, withstands
from brinkline.evaluation.masking.trial import with_ball
from brinkline.evaluation.preparing.setting import Common, open_setting


def warning_signs(
    model: Any, data: Any, *, norm: str = "linf", eps: Any, **options: Unpack[Common]
) -> list[Sign]:
    """Test plain PGD for the five signs, on the model's own gradient or that of `surrogate`."""
    if eps is None:
        raise InputError("warning_signs needs a radius: give eps=")
    checks = read_effort("thorough").checks
    with open_setting(model, data, norm, eps, **options) as setting:
        if setting.given is not None:
            setting.whole.surrogate = setting.given.model
        part = with_ball(setting.part(spread(setting.whole.all_rows(), 2 * checks.rows)))
        right = indices(withstands(part, part.x) > 0.5)
        if len(right) == 0:
            raise InputError("the model gets none of the rows right, so there is nothing to attack")
        sample = part.take(spread(right, checks.rows))
        return Signs(sample, TextbookPgd, checks, setting.is_random).check()
