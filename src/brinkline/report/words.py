"""Numbers, names and the threat model, as people read them."""

import math

from brinkline.evaluation.results import Stored

_NORMS = {"linf": "Linf", "l2": "L2", "l1": "L1", "l0": "L0", "l0-pixels": "L0 (pixels)"}
_PROOFS = {"crown": "CROWN", "slopes": "optimised slopes", "exact": "an exact solver"}
_ACCESS = {"gradients": "gradients", "scores": "scores only", "labels": "labels only"}


def percent(share: float, places: int = 1) -> str:
    """With more places where rounding would claim all or none."""
    while 0 < share < 1 and round(100 * share, places) in (0, 100):
        places += 1
    return f"{share:.{places}%}"


def one_line(text: str) -> str:
    """Without the line breaks and control codes that a name in a user's file may hold."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def counted(count: float, noun: str = "row") -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def amount(value: float) -> str:
    """Four significant digits, with whole thousands written out."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"


def size_in_words(size: float) -> str:
    levels = round(size * 510) / 2  # papers use small half levels too
    is_usual = 0 < levels <= (32 if levels.is_integer() else 8)
    in_levels = is_usual and math.isclose(size * 255, levels, rel_tol=1e-5)
    return f"{levels:g}/255" if in_levels else amount(size)


def norm_name(result: Stored) -> str:
    norm: str = result.details["threat"]["norm"]
    return _NORMS.get(norm, norm)


def threat_in_words(result: Stored) -> str:
    threat = result.details["threat"]
    parts, eps = [norm_name(result)], threat["eps"]
    if eps is not None:
        parts.append(f"radius {'per feature' if isinstance(eps, list) else size_in_words(eps)}")
    parts += restrictions(result)
    return ", ".join([*parts, "targeted" if threat["targeted"] else "untargeted"])


def restrictions(result: Stored) -> list[str]:
    """What narrows the attack beyond its radius, and so must be quoted with the figure."""
    threat = result.details["threat"]
    return [
        *(
            counted(len(threat[kind]), f"{kind} column")
            for kind in ("frozen", "integer")
            if threat.get(kind)
        ),
        *["8-bit images"] * (result.details["settings"].get("pixels") == "8bit"),
    ]


def access_in_words(result: Stored) -> str | None:
    access = result.details.get("access")
    return None if access is None else _ACCESS.get(access, str(access))


def is_by_queries(result: Stored) -> bool:
    return result.details.get("access") in ("scores", "labels")


def cost_in_words(result: Stored) -> str:
    cost = result.cost
    spent, unit = cost.passes, "model passes"
    if is_by_queries(result):
        spent, unit = cost.forward_passes, "queries"
    return f"{cost.seconds:.1f} s, {spent:,} {unit} ({spent / len(result):,.0f} a row)"


def proofs_in_words(result: Stored) -> str:
    """How many rows each method proved; empty if none did, and no budget ran out."""
    counts = dict(result.details.get("proofs") or {})
    left = counts.pop("out_of_budget", 0)
    parts = [f"{counted(count)} by {_PROOFS.get(name, name)}" for name, count in counts.items()]
    return ", ".join(parts + [f"{left:,} left when the budget ran out"] * bool(left))


def class_name(result: Stored, index: int) -> str:
    """Empty for a negative index, which stands for no answer on record."""
    names = result.details.get("class_names") or ()
    if index < 0:
        return ""
    if index < len(names):
        return str(names[index])
    return "rejected" if index == result.details["threat"].get("reject") else str(index)


def answers(result: Stored, row: int) -> tuple[str, str] | None:
    """The model's class on the clean row and on its example, if the result holds them."""
    if result.clean_answer is None or result.answer is None:
        return None
    before, after = int(result.clean_answer[row]), int(result.answer[row])
    return class_name(result, before), class_name(result, after)


def row_name(result: Stored, row: int) -> str:
    names = result.details.get("row_names")
    return str(names[row]) if names else f"Row {row}"
