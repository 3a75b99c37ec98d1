"""Modules whose buffers take their sizes from data."""

from typing import Any

import torch
from torch import nn

from brinkline.core.errors import InputError


class Fitted(nn.Module):
    """Its buffers are empty until `fit` or `load_state_dict` fills them."""

    def __init__(self, *buffers: str) -> None:
        super().__init__()
        for name in buffers:
            self.register_buffer(name, torch.empty(0))

    def check_fitted(self) -> None:
        if any(buffer.numel() == 0 for buffer in self.buffers(recurse=False)):
            raise InputError(f"{type(self).__name__} is not fitted: call fit or load_state_dict")

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *rest: Any, **options: Any
    ) -> None:
        for name, buffer in list(self.named_buffers(recurse=False)):
            if prefix + name in state_dict:
                setattr(self, name, buffer.new_empty(state_dict[prefix + name].shape))
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)
