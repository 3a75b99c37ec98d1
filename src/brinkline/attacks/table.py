"""Every attack that users can ask for by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from brinkline.attacks.accepted import accepted
from brinkline.attacks.carlini_wagner.attack import cw_l0, cw_l2, cw_linf
from brinkline.attacks.confident import confident
from brinkline.attacks.deepfool import deepfool
from brinkline.attacks.jsma import jsma
from brinkline.attacks.lbfgs import lbfgs
from brinkline.attacks.pgd import bim, fgsm, pgd
from brinkline.attacks.queries.combined import best_queries
from brinkline.attacks.queries.hopskipjump import hopskipjump
from brinkline.attacks.queries.rays import rays
from brinkline.attacks.queries.spsa import spsa
from brinkline.attacks.queries.square import square
from brinkline.attacks.smallest_change import single_search
from brinkline.attacks.smallest_radius import bim_min, fgsm_min


@dataclass(frozen=True)
class Method:
    # Takes a judge that has seen the clean rows, then the method's options as keywords.
    # A query attack takes an oracle in place of the judge.
    run: Callable[..., Any]
    norms: tuple[str, ...]  # the first is the default
    needs_radius: bool = True
    needs: Literal["gradients", "scores", "labels"] = "gradients"  # at the least

    @property
    def needs_gradient(self) -> bool:
        return self.needs == "gradients"


METHODS = {
    "fgsm": Method(fgsm, ("linf", "l2")),
    "bim": Method(bim, ("linf", "l2")),
    "pgd": Method(pgd, ("linf", "l2")),
    "confident": Method(confident, ("linf", "l2")),
    "accepted": Method(accepted, ("linf", "l2")),
    "fgsm-min": Method(fgsm_min, ("linf", "l2"), needs_radius=False),
    "bim-min": Method(bim_min, ("linf", "l2"), needs_radius=False),
    "lbfgs": Method(lbfgs, ("l2",), needs_radius=False),
    "deepfool": Method(deepfool, ("l2", "linf"), needs_radius=False),
    "jsma": Method(jsma, ("l0",), needs_radius=False),
    "fmn": Method(single_search, ("l2", "linf", "l1"), needs_radius=False),
    "swap": Method(single_search, ("l0", "l0-pixels"), needs_radius=False),
    "cw-l2": Method(cw_l2, ("l2",), needs_radius=False),
    "cw-l0": Method(cw_l0, ("l0-pixels", "l0"), needs_radius=False),
    "cw-linf": Method(cw_linf, ("linf",), needs_radius=False),
    "square": Method(square, ("linf", "l2"), needs="labels"),
    "spsa": Method(spsa, ("linf", "l2"), needs="scores"),
    "hopskipjump": Method(hopskipjump, ("l2", "linf"), needs_radius=False, needs="labels"),
    "rays": Method(rays, ("linf",), needs_radius=False, needs="labels"),
    "queries": Method(
        best_queries, ("l2", "linf", "l1", "l0", "l0-pixels"), needs_radius=False, needs="labels"
    ),
}
