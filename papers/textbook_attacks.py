"""FGSM, JSMA and L-BFGS on float32 probabilities, as they were first run against distillation.

brinkline's own versions work on log-odds, which never saturate, so they cannot show that failure.
Each function returns, per row, the size of a change that fools the network, or inf.
"""

import math

import numpy as np
import torch
from cw_trials import answers
from scipy.optimize import fmin_l_bfgs_b
from torch import Tensor, nn

from brinkline.attacks.jsma import best_pair
from brinkline.core.norms import NORMS


def fgsm(network: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
    point = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(_cross_entropy(network, point, y).sum(), point)
    point = (x + eps * gradient.sign()).clamp(0, 1)
    return NORMS["linf"].size(point - x).masked_fill(answers(network, point) == y, torch.inf)


def jsma(network: nn.Module, x: Tensor, targets: Tensor, gamma: float) -> Tensor:
    point, rows = x.clone(), torch.arange(len(x))
    for _ in range(int(gamma * x[0].numel()) // 2):
        here = point[rows].requires_grad_()
        (gradient,) = torch.autograd.grad(_probability(network, here, targets[rows]).sum(), here)
        # Probabilities sum to 1, so what helps the target hurts the others as much.
        helps = gradient.flatten(1)
        pair, found = best_pair(helps, helps, here.flatten(1) < 1)
        point.flatten(1)[rows[found, None], pair[found]] = 1
        rows = rows[found & (answers(network, point[rows]) != targets[rows])]
        if len(rows) == 0:
            break
    return NORMS["l0"].size(point - x).masked_fill(answers(network, point) != targets, torch.inf)


def lbfgs(network: nn.Module, x: Tensor, targets: Tensor, steps: int, searches: int) -> Tensor:
    def minimum(origin: Tensor, target: Tensor, weight: float) -> Tensor:
        def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
            point = torch.tensor(values, dtype=x.dtype, requires_grad=True)
            loss = _cross_entropy(network, point.view_as(origin), target).sum()
            loss = loss + weight * (point - origin.flatten()).square().sum()
            return loss.item(), torch.autograd.grad(loss, point)[0].double().numpy()

        start, box = origin.flatten().double().numpy(), [(0, 1)] * origin.numel()
        values, _, _ = fmin_l_bfgs_b(objective, start, bounds=box, maxiter=steps)
        return torch.tensor(values, dtype=x.dtype).view_as(origin)

    distance = torch.full((len(x),), torch.inf)
    for row, (origin, target) in enumerate(zip(x.split(1), targets.split(1), strict=True)):
        works, fails = 1e-3, 1e2
        for _ in range(searches):
            weight = math.sqrt(works * fails)
            point = minimum(origin, target, weight)
            if answers(network, point) == target:
                works, distance[row] = weight, min(distance[row], (point - origin).norm())
            else:
                fails = weight
    return distance


def _probability(network: nn.Module, x: Tensor, classes: Tensor) -> Tensor:
    return network(x).softmax(1).gather(1, classes[:, None]).squeeze(1)


def _cross_entropy(network: nn.Module, x: Tensor, classes: Tensor) -> Tensor:
    # The lowest floor that keeps the logarithm finite, so that it costs the attack nothing.
    return -_probability(network, x, classes).clamp_min(torch.finfo(x.dtype).tiny).log()
