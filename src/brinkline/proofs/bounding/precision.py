"""How many of float32's bits the products in dense layers and convolutions really use."""

from typing import Any

import torch

from brinkline.proofs.graphs.convolution import Conv
from brinkline.proofs.graphs.maps import Dense, Map, convolve

_TF32, _BFLOAT16 = 2.0**-10, 2.0**-7  # one unit in the last place, since they may truncate


def coarse_products(device: torch.device) -> dict[type[Map], float]:
    """The kinds of map whose operands are cut short first, and the share that each may lose."""
    if device.type == "cuda":  # by the settings, since a probe's size would choose its kernel
        backends: Any = torch.backends
        modes: dict[type[Map], Any] = {Dense: backends.cuda.matmul, Conv: backends.cudnn.conv}
        return {kind: _TF32 for kind, mode in modes.items() if mode.fp32_precision == "tf32"}
    return {} if _keeps_every_bit(device) else dict.fromkeys((Dense, Conv), _BFLOAT16)


def can_walk_in_float32(device: torch.device) -> bool:
    """Whether the worst case of float32's rounding holds for `Conv.backward` and its like."""
    return _has_onednn(device) and _keeps_every_bit(device)


def _has_onednn(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.mkldnn.is_available()


def _keeps_every_bit(device: torch.device) -> bool:
    """By trial, since the environment variables of torch's libraries have a say too."""
    fine = torch.full((64, 64), 1 + 2**-22, dtype=torch.float32, device=device)
    unit, image = torch.eye(64).to(fine), fine.view(1, 8, 8, 64).movedim(-1, 1)
    kernel = unit[..., None, None]
    same = convolve(image, kernel, [0, 0]) if _has_onednn(device) else torch.conv2d(image, kernel)
    return torch.equal(fine @ unit, fine) and torch.equal(same, image)
