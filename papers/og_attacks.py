"""The attacks of Athalye et al. (2018) that are written out by hand."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import brinkline as bl
from brinkline.core.goal import Goal
from brinkline.defences import DefenseGAN

Attack = Callable[[Tensor, Tensor], Tensor]  # from rows and labels to the points to score
_BATCH_ROWS = 50
_CONFIDENCE = 5.0  # of the classifier on the generator's images


def margin(logits: Tensor, y: Tensor) -> Tensor:
    return Goal.avoid(y, logits.shape[1]).margin(logits)


def likelihood(logits: Tensor, y: Tensor) -> Tensor:
    return -F.cross_entropy(logits, y, reduction="none")


@dataclass(frozen=True)
class Ball:
    norm: str
    eps: float

    def project(self, x: Tensor, points: Tensor) -> Tensor:
        if self.norm == "linf":
            return points.clamp(x - self.eps, x + self.eps).clamp(0, 1)
        return (x + (points - x).renorm(2, 0, self.eps)).clamp(0, 1)

    def steepest(self, gradient: Tensor) -> Tensor:
        if self.norm == "linf":
            return gradient.sign()
        return F.normalize(gradient.flatten(1), eps=1e-30).view_as(gradient)


def until_fooled(model: nn.Module, ball: Ball, **options: object) -> Attack:
    """The library's PGD, which leaves a row at its first example."""

    def attack(x: Tensor, y: Tensor) -> Tensor:
        return bl.attack(
            model, (x, y), "pgd", norm=ball.norm, eps=ball.eps, screen=False, **options
        ).adversarial

    return attack


def to_the_end(
    model: nn.Module,
    ball: Ball,
    steps: int,
    step_size: float | None = None,
    loss: Callable[[Tensor, Tensor], Tensor] = margin,
) -> Attack:
    """PGD that never stops early: against noise or a detector, a narrow win is none."""
    length = step_size or 2.5 * ball.eps / steps

    def attack(x: Tensor, y: Tensor) -> Tensor:
        points = x.clone()
        for _ in range(steps):
            losses = loss(model(points.requires_grad_()), y)
            (gradient,) = torch.autograd.grad(losses.sum(), points)
            points = ball.project(x, points.detach() - length * ball.steepest(gradient))
        return points

    return lambda x, y: torch.cat(list(map(attack, x.split(_BATCH_ROWS), y.split(_BATCH_ROWS))))


def thermometer_ramps(x: Tensor, levels: int = 16) -> Tensor:
    """Equal to the code wherever x is a multiple of 1 / levels, and straight in between."""
    marks = torch.arange(levels).view(-1, 1, 1)
    return (levels * x.unsqueeze(2) - marks + 1).clamp(0, 1).flatten(1, 2)


def search_latents(defence: DefenseGAN, net: nn.Module, ball: Ball, steps: int) -> Attack:
    """The nearest misclassified G(z), moved into the ball where it lies outside."""

    def attack(x: Tensor, y: Tensor) -> Tensor:
        z = defence.encode(x).requires_grad_()
        optimiser, weight = torch.optim.Adam([z], 0.05), torch.ones(len(x))
        best, least = x.clone(), torch.full_like(weight, torch.inf)
        for _ in range(steps):
            made = defence.generator(z)
            squares, gap = (made - x).square().flatten(1).sum(1), margin(net(made), y)
            fools = gap < -_CONFIDENCE
            closer = fools & (squares < least)
            best[closer], least[closer] = made.detach()[closer], squares.detach()[closer]
            (z.grad,) = torch.autograd.grad((squares + weight * gap).sum(), z)
            optimiser.step()
            weight = weight * torch.where(fools, 0.97, 1.03)
        return ball.project(x, best)

    return attack
