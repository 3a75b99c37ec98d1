"""Images whose channels are not where the model expects them."""

from contextlib import suppress
from enum import Enum
from typing import Any

from torch import Tensor

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.core.model import Model


class Layout(Enum):
    AS_GIVEN = "as given"
    CHANNELS_LAST = "(height, width, channels), with the channels moved first for the model"
    NO_CHANNEL = "(height, width), with one channel added for the model"

    def apply(self, x: Tensor) -> Tensor:
        if self is Layout.CHANNELS_LAST:
            x = x.movedim(-1, 1)
        return (x.unsqueeze(1) if self is Layout.NO_CHANNEL else x).contiguous()

    def restore(self, x: Tensor) -> Tensor:
        if self is Layout.CHANNELS_LAST:
            return x.movedim(1, -1).contiguous()
        return x.squeeze(1) if self is Layout.NO_CHANNEL else x


def declared_shape(network: Any) -> tuple[int | None, ...]:
    """The shape of a row, if the model has an `input_shape`. Open sizes are None."""
    shape = getattr(network, "input_shape", None)
    return tuple(shape) if isinstance(shape, tuple | list) else ()


def wants_channels_last(shape: tuple[int | None, ...]) -> bool:
    return len(shape) == 3 and shape[2] in (1, 3) and shape[0] not in (1, 3)


def as_declared(x: Tensor, network: Any) -> Tensor:
    """Images for a model that wants their channels last, or wants grey ones flat."""
    shape = declared_shape(network)
    if x.ndim == 4 and wants_channels_last(shape) and x.shape[1] == shape[2] != x.shape[3]:
        return x.movedim(1, -1)
    if x.ndim == 4 and x.shape[1] == 1 and shape == (x.shape[1:].numel(),):
        return x.flatten(1)
    return x


def find_layout(model: Model, row: Tensor, findings: list[Finding]) -> Layout:
    """The data is rearranged only if the model cannot take it as it is."""
    try:
        model.scores(row)
    except InputError:
        channels_last = row.ndim == 4 and row.shape[-1] <= 4
        if channels_last or row.ndim == 3:
            layout = Layout.CHANNELS_LAST if channels_last else Layout.NO_CHANNEL
            with suppress(InputError):
                model.scores(layout.apply(row))
                findings.append(Finding("input", f"The images were read as {layout.value}."))
                return layout
        raise
    return Layout.AS_GIVEN
