"""Operations that only move values, and fill in none of their own. Torch moves their names."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from brinkline.proofs.reading.building import NoRule, Value, builder_of

# With the arguments that hold those values. Views need no entry.
MOVES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(
        """cat channel_shuffle clone flip gather index index_select
        pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d repeat replication_pad1d
        replication_pad2d roll stack upsample_nearest1d upsample_nearest2d
        _upsample_nearest_exact2d""".split(),  # noqa: SIM905
        (0,),
    ),
    **dict.fromkeys(("copy", "fill", "select_scatter", "slice_scatter"), (0, 1)),
    **dict.fromkeys(("constant_pad_nd", "masked_fill"), (0, 2)),
    "where": (1, 2),
}
_BASE = 1 << 18  # a name has three such digits, each of which float32 can hold


def move(func: Any, operands: list[Any], holders: tuple[int, ...], dtype: torch.dtype) -> Value:
    """In the model's own type, since that can decide which pixel is the nearest."""
    options = [each for at, each in enumerate(operands) if at not in holders]
    if any(isinstance(each, Value) for each in tree_leaves(options)):
        raise NoRule("at places that depend on the input")
    builder = builder_of(*tree_leaves(operands))
    names = {
        id(each): builder.named(each).names
        for each in tree_leaves([operands[at] for at in holders])
    }

    def digits(operand: Any, unit: int) -> Any:
        if isinstance(operand, list):
            return [digits(each, unit) for each in operand]
        held = (names[id(operand)].long() // unit % _BASE).to(dtype)
        return held if isinstance(operand, Tensor | Value) else float(held)

    def moved(unit: int) -> Tensor:
        arguments = {
            formal.name: digits(each, unit) if at in holders else each
            for at, (formal, each) in enumerate(zip(func._schema.arguments, operands, strict=True))
        }
        result: Tensor = func(**arguments)
        return result.double() * unit

    return Value(moved(1) + moved(_BASE) + moved(_BASE**2), builder)
