"""Picking the layers of a user's network."""

from torch import nn

from brinkline.core.errors import InputError

Kinds = type[nn.Module] | tuple[type[nn.Module], ...]
ACTIVATIONS: Kinds = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SELU, nn.CELU),
    *(nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish, nn.Softplus, nn.Tanh),
)


def layer_names(network: nn.Module, kinds: Kinds) -> list[str]:
    """A layer that the network holds in several places is named in each."""
    if not isinstance(network, nn.Module):
        raise InputError(f"the network must be a torch module, not a {type(network).__name__}")
    layers = network.named_modules(remove_duplicate=False)
    names = [name for name, layer in layers if name and isinstance(layer, kinds)]
    if not names:
        raise InputError(
            "the network has no layer of the kinds in after=. If it calls its activations as "
            "functions, name other layers, as in after=(nn.Conv2d, nn.Linear)"
        )
    return names
