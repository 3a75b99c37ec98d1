"""The three remedies of Athalye et al. (2018), as modules for users to compose."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.core.graft import graft
from brinkline.core.norms import EUCLIDEAN, dot
from brinkline.core.rows import per_row
from brinkline.inputs.arguments import read_count
from brinkline.inputs.outputs import unwrap

Layer = Callable[[Tensor], Any]


class BPDA(nn.Module):
    """Runs `layer` forwards, and differentiates `surrogate` in its place: by default, nothing."""

    def __init__(self, layer: Layer, surrogate: Layer | None = None) -> None:
        super().__init__()
        self.layer, self.surrogate = layer, surrogate

    def forward(self, x: Tensor) -> Tensor:
        exact = _without_history(self.layer, x)
        if not (x.requires_grad and torch.is_grad_enabled()):
            return exact
        twin = x if self.surrogate is None else self.surrogate(x)
        if twin.shape != exact.shape:
            raise InputError(
                f"BPDA's layer returns rows of shape {tuple(exact.shape[1:])}, but it is "
                f"differentiated as one that returns {tuple(twin.shape[1:])}; give it a "
                "surrogate with the layer's shape"
            )
        return graft(exact.to(twin), twin)


class EOT(nn.Module):
    """The mean of a random classifier's scores over fresh draws."""

    def __init__(self, model: Layer, draws: int = 20) -> None:
        super().__init__()
        self.model, self.draws = model, read_count(draws, "draws")

    def forward(self, x: Tensor) -> Tensor:
        # Each draw is a call of its own, since some models draw once for a whole batch.
        scores = [unwrap(self.model(x.clone()), x) for _ in range(self.draws)]
        return torch.stack(scores).mean(0)


class Reparameterised(nn.Module):
    """`decoder(encoder(x))`, for a defence that projects its input on a decoder's range.

    The encoder, often a long optimisation, is never differentiated. The gradient is taken with
    respect to the code, and handed back as the change of the input that this step in the code
    makes. So an attack moves along the decoder's range, where the defence changes nothing.
    """

    def __init__(self, decoder: Layer, encoder: Layer, iterations: int = 10) -> None:
        super().__init__()
        self.decoder, self.encoder = decoder, encoder
        self.iterations = read_count(iterations, "iterations")

    def forward(self, x: Tensor) -> Tensor:
        code = _without_history(self.encoder, x)
        decoded = _without_history(self.decoder, code)
        if decoded.shape != x.shape:
            raise InputError(
                f"the decoder returns rows of shape {tuple(decoded.shape[1:])}, and must return "
                f"the input's, {tuple(x.shape[1:])}"
            )
        if not (x.requires_grad and torch.is_grad_enabled()):
            return decoded
        twin = x.clone()
        twin.register_hook(lambda gradient: self._along_range(code, gradient))
        return graft(decoded, twin)

    def _along_range(self, code: Tensor, gradient: Tensor) -> Tensor:
        """The nearest change that a step in the code can make, by conjugate gradients."""
        with torch.enable_grad():
            code = code.detach().requires_grad_()
            decoded = self.decoder(code)
            probe = torch.zeros_like(decoded, requires_grad=True)
            (pulled,) = torch.autograd.grad(decoded, code, probe, create_graph=True)

        def pull(change: Tensor) -> Tensor:
            return torch.autograd.grad(decoded, code, change, retain_graph=True)[0]

        def push(step: Tensor) -> Tensor:
            return torch.autograd.grad(pulled, probe, step, retain_graph=True)[0]

        def ratio(above: Tensor, below: Tensor, like: Tensor) -> Tensor:
            return per_row((above / below).nan_to_num(0, 0, 0), like)

        target = EUCLIDEAN.steepest(gradient)
        left = target.clone()
        step = slope = pull(left)
        # Past convergence, the method would amplify its own rounding errors.
        enough = 1e-10 * dot(slope, slope)
        for _ in range(self.iterations):
            moved, before = push(step), dot(slope, slope)
            left -= moved * ratio(before * (before > enough), dot(moved, moved), moved)
            slope = pull(left)
            step = slope + step * ratio(dot(slope, slope), before, step)
        return (target - left) * per_row(dot(gradient, target), target)


@torch.no_grad()
def _without_history(layer: Layer, x: Tensor) -> Tensor:
    return torch.as_tensor(layer(x.detach().clone()), device=x.device).detach()
