"""The user's choice of architecture, checked against the data."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.core.model import Meter, Model
from brinkline.inputs import probes
from brinkline.inputs.arguments import read_normalisation
from brinkline.inputs.classifier import Classifier
from brinkline.inputs.layout import Layout, find_layout
from brinkline.inputs.outputs import Form, Reader
from brinkline.inputs.tensors import check_classes
from brinkline.training.architectures import ARCHITECTURES, Standardise
from brinkline.training.folder import is_folder, own_network

_MOST_SPARE_CLASSES = 1000
_SHAKES = 3


@dataclass
class Blueprint:
    build: Callable[[], nn.Module]
    layout: Layout
    reader: Reader
    name: str | None  # of a built-in architecture
    channels_last: bool = True
    can_be_attacked: bool = True  # a gradient reaches its input
    normalisation: Standardise | None = None
    made: list[nn.Module] = field(default_factory=list)

    def new_network(self) -> nn.Module:
        """Draws its weights from the global generator."""
        network = self.build()
        self.made.append(network)
        if self.channels_last:
            set_memory_format(network, torch.channels_last)
        if self.normalisation is None:
            return network
        return nn.Sequential(copy.deepcopy(self.normalisation), network)


def set_memory_format(network: nn.Module, memory_format: torch.memory_format) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(memory_format=memory_format)


def has_channels_last(x: Tensor) -> bool:
    return x.ndim == 4 and x.shape[-1] <= 4 < x.shape[1]


def trial_network(architecture: Any) -> nn.Module | None:
    """A copy of the user's own architecture, to read the data for and to try out."""
    if architecture is None or (isinstance(architecture, str) and architecture in ARCHITECTURES):
        return None
    if isinstance(architecture, str | PathLike) and not (
        ":" in str(architecture) or is_folder(architecture)
    ):
        raise InputError(
            f"unknown architecture {str(architecture)!r}; choose from "
            f"{', '.join(ARCHITECTURES)}, or give file.py:factory or a model folder"
        )
    return own_network(architecture)


def read_blueprint(
    architecture: Any, trial: nn.Module | None, x: Tensor, y: Tensor, mean: Any, std: Any
) -> Blueprint:
    if len(y.unique()) < 2:
        raise InputError("training needs rows of at least two classes")
    if trial is None:
        if mean is not None or std is not None:
            raise InputError(
                "mean and std are for your own architecture: built-in ones find theirs"
            )
        blueprint = _built_in(architecture, x, y)
    else:
        blueprint = _users_own(architecture, trial, x)
    check_classes(y, blueprint.reader.classes, "label")
    if mean is not None or std is not None:
        shift, scale = read_normalisation(blueprint.layout, x, mean, std, x.device)
        blueprint.normalisation = Standardise.by(
            torch.zeros(()) if shift is None else shift, torch.ones(()) if scale is None else scale
        )
    return blueprint


def _built_in(chosen: str, x: Tensor, y: Tensor) -> Blueprint:
    classes, layout = int(y.max()) + 1, Layout.AS_GIVEN
    if classes > len(y.unique()) + _MOST_SPARE_CLASSES:
        raise InputError(f"the labels reach {classes - 1}; number the classes from 0, without gaps")
    # The mlp takes rows in any layout, so nothing would tell `evaluate` to rearrange them.
    if chosen != "mlp" and x.ndim == 3:
        layout = Layout.NO_CHANNEL
    elif chosen != "mlp" and has_channels_last(x):
        layout = Layout.CHANNELS_LAST
    sample = layout.apply(x[:: max(1, len(x) // 4096)])
    reader = Reader(Form.LOGITS, classes)
    return Blueprint(lambda: ARCHITECTURES[chosen](sample, classes), layout, reader, chosen)


def _users_own(architecture: Any, trial: nn.Module, x: Tensor) -> Blueprint:
    sample = probes.sample_of(x)
    model = Model(Classifier(trial, torch.float32), Meter(len(sample)))
    layout = find_layout(model, sample[:1], [])
    sample = layout.apply(sample)
    reader = Reader.of(model.scores(sample), 2)
    can_be_attacked = _has_input_gradient(_shaken(trial, 1e-3), sample)  # weights may start at 0
    if reader.form is Form.ONE_PROBABILITY:
        # The one logit of a new net may happen to lie in 0..1.
        shaken = [Classifier(_shaken(trial, 10), torch.float32)(sample) for _ in range(_SHAKES)]
        reader = Reader.of(torch.cat(shaken), 2)
    set_memory_format(trial, torch.channels_last)
    try:
        model.scores(sample)
        channels_last = True
    except InputError:  # a `view` in the net needs the usual order in memory
        channels_last = False

    def build() -> nn.Module:
        network = own_network(architecture)
        Classifier(network, torch.float32)(sample)  # gives lazy layers their shapes
        return network

    return Blueprint(build, layout, reader, None, channels_last, can_be_attacked)


def _shaken(network: nn.Module, size: float) -> nn.Module:
    network = own_network(network)
    for weight in network.parameters():
        if weight.requires_grad:
            weight.add_(torch.randn_like(weight), alpha=size)
    return network


def _has_input_gradient(network: nn.Module, sample: Tensor) -> bool:
    """Refuses a network that has none for its weights either."""
    classifier = Classifier(network, torch.float32)
    with torch.enable_grad():
        if not classifier(sample).requires_grad:
            raise InputError(
                "the architecture has no weights that can be trained: it must return scores, "
                "with their gradient"
            )
    try:
        return bool(Model(classifier, Meter(1)).gradient(sample, lambda z: z[:, 0])[2].any())
    except (InputError, RuntimeError):  # as from a trip through NumPy
        return False
