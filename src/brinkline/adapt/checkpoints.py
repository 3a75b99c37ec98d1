"""Turn off activation checkpointing in a forward pass that is being watched.

A checkpoint runs its layers again in the backward pass, unwatched, and hands back their saved
tensors by position. Any operation that the watcher added would shift them.
"""

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

_KEEPING = saved_tensors_hooks(Tensor.detach, lambda saved: saved)


def leave_checkpoint() -> None:
    """If one is under way, tensors are saved as usual for the rest of it."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint":
        # The hooks are a stack. Ours take the place of the checkpoint's, and its end removes them.
        _KEEPING.__exit__()
        _KEEPING.__enter__()
