"""`attack`: one method, by its name."""

from collections.abc import Callable
from functools import partial
from typing import Any

from brinkline.attacks.table import METHODS, Method
from brinkline.core.errors import InputError
from brinkline.core.files import digest
from brinkline.core.findings import Finding
from brinkline.core.judge import Judge
from brinkline.core.norms import LINF
from brinkline.evaluation.asking import black_box
from brinkline.evaluation.asking.substitute import substitute
from brinkline.evaluation.asking.transfer import transfer
from brinkline.evaluation.photos import photos_of
from brinkline.evaluation.preparing.setting import Common, Setting, open_setting
from brinkline.evaluation.results import Found
from brinkline.evaluation.running.run import entry_point
from brinkline.evaluation.running.solving import solve
from brinkline.evaluation.targets import CASES, TargetCase
from brinkline.inputs.images.folder import holds_images
from brinkline.inputs.options import check_options
from brinkline.inputs.tensors import as_tensor
from brinkline.inputs.threat import read_norm

_QUERIES = 5000
_PROBED_ROWS = 4
_SLOW_PARTS = (128, 8)  # rows in each, and how many at most, for workers and the journal
_PHOTO_EPS = 4 / 255
# These first need the whole setting, and then return their search.
_TRANSFERS = {
    "substitute": Method(substitute, ("linf", "l2"), needs="labels"),
    "transfer": Method(transfer, ("linf", "l2", "l1", "l0", "l0-pixels"), needs="labels"),
}


@entry_point
def attack(
    model: Any,
    data: Any,
    method: str | None = None,
    *,
    norm: str | None = None,
    eps: Any = None,
    **options: Any,
) -> Found:
    """Run one named attack. `options` are the method's own, and those of `evaluate`.

    With no name, it is PGD within `eps` or else FMN, or query attacks if there are no gradients.
    For image files it is `confident`, on 8-bit images within 4/255 unless `eps` is given.
    `targets` may also be "best", "average" or "worst": the nearest wrong class of each row, a
    random one, or the farthest.
    """
    common = {key: options.pop(key) for key in Common.__optional_keys__ & options.keys()}
    name = _default(norm, eps, common) if method is None else str(method).lower()
    if method is None and holds_images(data) and (norm is None or read_norm(norm) is LINF):
        name = "queries" if name == "queries" else "confident"
        if eps is None:
            eps, common["pixels"] = _PHOTO_EPS, common.get("pixels") or "8bit"
    chosen, norm = _read_method(name, norm, eps, options)
    if not chosen.needs_gradient:
        common["queries"] = _QUERIES if common.get("queries") is None else common["queries"]
    elif common.get("queries") is not None:
        raise InputError(f"{name} follows gradients, so it takes no queries=")
    targets = common.get("targets")
    case = common.pop("targets") if isinstance(targets, str) and targets in CASES else None

    with open_setting(model, data, norm, eps, **common) as setting:
        if method is None and not options and setting.access != "gradients":
            name, chosen = "queries", METHODS["queries"]
        is_guided = setting.has_rough_twin or not (setting.given is None or setting.given.is_exact)
        if is_guided and name in ("bim", "pgd"):
            options.setdefault("screen", False)  # another model's margins rule out no row
        cases = None if case is None else TargetCase(case, setting)
        if chosen.needs_gradient:
            if not chosen.needs_radius:
                setting.split_finer(*_SLOW_PARTS)
            work = _with_gradients(setting, name, partial(chosen.run, **options))
        else:
            work = _with_queries(setting, name, chosen, options, cases.per_row if cases else 1)
        choices = {key: _noted(value) for key, value in options.items()}
        choices = {"method": name, **choices} | ({"targets": case} if cases else {})
        whole_work = partial(cases, work) if cases else work
        photos = photos_of(
            setting, whole_work, chosen.needs_gradient, name == "confident" and not cases
        )
        solved = solve(setting, photos or whole_work, **choices)
        fields, goal = solved.fields(), setting.whole.goal
        if photos is not None:
            fields = photos.fields(solved, fields)
        if cases is None:
            return Found(**fields, targets=goal.target if goal.targeted else None)
        fields["details"]["threat"]["targeted"] = True
        return Found(**fields, targets=solved.column("targets", goal.label))


def _noted(option: Any) -> Any:
    """Rows of data are too many to keep with the settings."""
    if isinstance(option, tuple):
        return [_noted(item) for item in option]
    is_data = getattr(option, "ndim", 0) > 0
    return digest([as_tensor(option, "an option")]) if is_data else option


def _default(norm: str | None, eps: Any, common: dict[str, Any]) -> str:
    if common.get("queries") is not None:
        return "queries"
    chosen = "l2" if norm is None else read_norm(norm).name
    names = ("pgd", "fmn", "swap") if eps is not None else ("fmn", "swap")
    return next(name for name in names if chosen in METHODS[name].norms)


def _read_method(
    name: str, norm: str | None, eps: Any, options: dict[str, Any]
) -> tuple[Method, str]:
    methods = METHODS | _TRANSFERS
    if name not in methods:
        raise InputError(f"unknown attack {name!r}; choose from {', '.join(methods)}")
    chosen = methods[name]
    default = "linf" if name == "queries" and eps is not None else chosen.norms[0]
    norm = default if norm is None else read_norm(norm).name
    if norm not in chosen.norms:
        raise InputError(f"{name} works in {' and '.join(chosen.norms)}, not in {norm}")
    if chosen.needs_radius and eps is None:
        raise InputError(f"{name} needs a radius: give eps= (--eps)")
    check_options(name, chosen.run, options)
    return chosen, norm


def _with_gradients(
    setting: Setting, name: str, run: Callable[[Judge], None]
) -> Callable[[Judge], None]:
    if setting.given is not None:
        setting.whole.surrogate = setting.given.model
    if not setting.whole.surrogate.differentiable:
        raise InputError(
            f"{name} needs gradients, and the model gives none; use evaluate or a query attack "
            "(queries, hopskipjump, rays, square), or give a surrogate"
        )

    def work(judge: Judge) -> None:
        judge.submit_clean()
        with judge.stage(name):
            run(judge)
            flat = judge.problem.take(judge.standing()[:_PROBED_ROWS])
            if len(flat) and not flat.surrogate.gradient(flat.x, flat.goal.log_odds)[2].any():
                message = (
                    f"The model's gradient is zero or NaN, so {name} had nothing to follow. Use "
                    "evaluate or distance, which repair that."
                )
                setting.findings.append(Finding("masked-gradient", message, casts_doubt=True))

    return work


def _with_queries(
    setting: Setting, name: str, chosen: Method, options: dict[str, Any], targets: int
) -> Callable[[Judge], None]:
    """A row's budget is shared by its `targets`."""
    if chosen.needs == "scores" and setting.access == "labels":
        raise InputError(f"{name} needs scores, and the model gives only labels; try hopskipjump")
    if name in _TRANSFERS:
        search = chosen.run(setting, **options)
    else:
        search = partial(chosen.run, **options)
    budget = setting.options.get("queries") or _QUERIES
    queries = black_box.allowance(setting, budget) // targets
    if queries < 1:
        raise InputError(f"{budget} queries a row are too few to share among {targets} targets")
    setting.findings.append(black_box.weaker_evidence(setting, budget, casts_doubt=False))

    def work(judge: Judge) -> None:
        black_box.ask_only(setting, judge, queries, search)

    return work
