"""The detector of Ma et al. (2018), by local intrinsic dimensionality (LID)."""

from contextlib import ExitStack
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.core.rows import per_row
from brinkline.defences.checks import read_positive, read_rows
from brinkline.defences.fitted import Fitted
from brinkline.defences.layers import ACTIVATIONS, Kinds, layer_names
from brinkline.inputs.arguments import read_count
from brinkline.inputs.borrowing import first_weight, in_eval_mode, own_process_state
from brinkline.inputs.outputs import unwrap

_TINY = 1e-12
_BATCH_ROWS = 128


class LIDDetector(Fitted):
    """A network's logits and one more column, which is the largest where the row is rejected.

    LID is measured at the input, after each layer of the kinds in `after`, and at the logits.
    Neighbours come from clean rows that `fit` stores, so a row never depends on its batch.
    """

    reject_class = -1
    reference: Tensor  # (rows, the units of all the layers)
    weight: Tensor
    bias: Tensor

    def __init__(
        self, network: nn.Module, neighbours: int = 20, after: Kinds = ACTIVATIONS
    ) -> None:
        super().__init__("reference", "weight", "bias")
        self.layers, self.network = layer_names(network, after), network
        self.neighbours = read_count(neighbours, "neighbours", least=2)
        if (weight := first_weight(network)) is not None:
            for name, buffer in list(self.named_buffers(recurse=False)):
                setattr(self, name, buffer.to(weight))

    def forward(self, x: Tensor) -> Tensor:
        self.check_fitted()
        activations = self._activations(x)
        logits = activations[-1]
        alarm = F.linear(self._dimensions(activations, self.reference), self.weight, self.bias)
        return torch.cat([logits, logits.amax(1, keepdim=True) + alarm], 1)

    def fit(
        self,
        clean: Any,
        adversarial: Any,
        *,
        reference: int = 100,
        false_alarms: float = 0.05,
        seed: int = 0,
    ) -> Self:
        """Learn to tell `adversarial` rows from the `clean` rows that they were made from.

        `reference` clean rows are set aside as neighbours. Noise as large as each attack counts as
        clean, and rows that the attack left unchanged are no examples. The threshold rejects a
        share `false_alarms` of the clean rows.
        """
        x, attacked = (read_rows(rows, self.reference.dtype) for rows in (clean, adversarial))
        count = read_count(reference, "reference", least=self.neighbours)
        share = read_positive(false_alarms, "false_alarms", 1)
        if x.shape != attacked.shape:
            raise InputError(
                f"adversarial has shape {tuple(attacked.shape)} and clean {tuple(x.shape)}: "
                "give one example for each clean row"
            )
        with own_process_state(read_count(seed, "seed", least=0)), in_eval_mode(self.network):
            order = torch.randperm(len(x))
            aside, x, attacked = x[order[:count]], x[order[count:]], attacked[order[count:]]
            length = (attacked - x).flatten(1).norm(dim=1)
            if not (length > 0).any():
                raise InputError(f"no adversarial row is left once {count} rows are set aside")
            noise = F.normalize(torch.randn_like(x).flatten(1)).view(x.shape) * per_row(length, x)
            noisy = (x + noise).clamp(x.min(), x.max())
            stored = torch.cat(self._activations(aside.to(self.reference)), 1)
            of_clean, of_noisy, of_attacked = (
                self._measure(rows, stored) for rows in (x, noisy[length > 0], attacked[length > 0])
            )
            weight = _logistic_weights(torch.cat([of_clean, of_noisy]), of_attacked)
            self.reference, self.weight = stored, weight[None].to(stored)
            self.bias = -(of_clean @ weight).quantile(1 - share)[None].to(stored)
        return self

    def _activations(self, x: Tensor) -> list[Tensor]:
        seen = [x.flatten(1).clone()]  # copies, since a later layer may work in place

        def note(layer: nn.Module, inputs: object, output: Tensor) -> None:
            seen.append(output.flatten(1).clone())

        with ExitStack() as hooks:
            for layer in {self.network.get_submodule(name) for name in self.layers}:
                hooks.enter_context(layer.register_forward_hook(note))
            logits = unwrap(self.network(x), x)
        return [*seen, logits]

    def _dimensions(self, activations: list[Tensor], reference: Tensor) -> Tensor:
        widths = [layer.shape[1] for layer in activations]
        if sum(widths) != reference.shape[1]:
            raise InputError("the detector was fitted on rows of another size")
        pairs = zip(activations, reference.split(widths, 1), strict=True)
        return torch.stack([local_dimension(*pair, self.neighbours) for pair in pairs], 1)

    def _measure(self, x: Tensor, reference: Tensor) -> Tensor:
        batches = (self._activations(rows.to(reference)) for rows in x.split(_BATCH_ROWS))
        return torch.cat([self._dimensions(batch, reference) for batch in batches]).cpu().double()

    def extra_repr(self) -> str:
        return f"neighbours={self.neighbours}"


def local_dimension(rows: Tensor, reference: Tensor, neighbours: int) -> Tensor:
    """The maximum-likelihood estimate, -1 / mean(log(r_i / r_k)), over the k nearest."""
    precision = torch.promote_types(rows.dtype, torch.float32)
    distances = torch.cdist(rows.to(precision), reference.to(precision))
    logs = distances.topk(neighbours, largest=False).values.clamp_min(_TINY).log()
    return (1 / (logs[:, -1:] - logs).mean(1).clamp_min(1e-4)).to(rows.dtype)


def _logistic_weights(negative: Tensor, positive: Tensor) -> Tensor:
    """Logistic regression on standardised features, with a unit ridge, by Newton's method."""
    features = torch.cat([negative, positive])
    labels = (torch.arange(len(features)) >= len(negative)).to(features)
    spread = features.std(0).clamp_min(1e-6)
    design = F.pad((features - features.mean(0)) / spread, (0, 1), value=1)
    weight, ridge = design.new_zeros(design.shape[1]), torch.eye(design.shape[1]).to(design)
    for _ in range(25):
        chance = torch.sigmoid(design @ weight)
        curvature = (design.T * chance * (1 - chance)) @ design + ridge
        weight -= torch.linalg.solve(curvature, design.T @ (chance - labels) + weight)
    return weight[:-1] / spread
