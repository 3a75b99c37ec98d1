"""The exact smallest changes for linear models, in every norm."""

import numpy as np
import torch
from models import true_distance


def smallest_change(model, x, y, norm):
    """Untargeted, in the box 0..1."""
    if norm in ("linf", "l2"):
        return true_distance(model, x, y, norm)
    weight, bias = model[-1].weight.detach().double(), model[-1].bias.detach().double()
    flat = x.flatten(1).double()
    logits = flat @ weight.T + bias
    gap = (logits.gather(1, y[:, None]) - logits).scatter(1, y[:, None], torch.inf)[:, :, None]
    pull = weight[None] - weight[y][:, None]
    room, slope = torch.where(pull > 0, 1 - flat[:, None], flat[:, None]), pull.abs()
    gain = room * slope
    if norm == "l1":
        # Spend on the steepest values first.
        order = slope.argsort(descending=True)
        gain, slope = gain.gather(2, order), slope.gather(2, order)
        needed = (gap - gain.cumsum(2) + gain).clamp_min(0).minimum(gain)
        cost = (needed / slope).nan_to_num().sum(2)
    else:
        if norm == "l0-pixels":
            gain = gain.unflatten(2, (x.shape[1], -1)).sum(2)
        cost = (gain.sort(descending=True).values.cumsum(2) <= gap).sum(2) + 1.0
    return cost.masked_fill(gain.sum(2) <= gap[:, :, 0], torch.inf).amin(1).double()


def smallest_change_to(model, x, target, norm):
    """Targeted, by a general solver: the target has to beat every other class at once."""
    from scipy.optimize import LinearConstraint, linprog, minimize

    weight, bias = (p.detach().double().numpy() for p in model[-1].parameters())
    answers = []
    for row, wanted in zip(x.flatten(1).double().numpy(), target.tolist(), strict=True):
        lead = weight - weight[wanted]
        slack = -(lead @ row + bias - bias[wanted])
        n, eye = len(row), np.eye(len(row))
        box = list(zip(-row, 1 - row, strict=True))
        if norm == "l2":
            beats = LinearConstraint(lead, ub=slack)
            found = minimize(
                lambda d: (d @ d, 2 * d),
                0 * row,
                jac=True,
                bounds=box,
                constraints=beats,
                tol=1e-10,
            )
            answers.append(found.fun**0.5)
            continue
        # Extra variables bound the sizes: one for all values in Linf, and one each in L1.
        sizes = np.ones((n, 1)) if norm == "linf" else eye
        extra = sizes.shape[1]
        rules = np.block([[lead, np.zeros((len(lead), extra))], [eye, -sizes], [-eye, -sizes]])
        cost, limits = np.r_[np.zeros(n), np.ones(extra)], np.r_[slack, np.zeros(2 * n)]
        answers.append(linprog(cost, rules, limits, bounds=box + [(0, None)] * extra).fun)
    return torch.tensor(answers)
