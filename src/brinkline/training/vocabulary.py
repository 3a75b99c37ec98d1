"""All that a model folder can name. Nothing here reads a file or calls what it is given."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from brinkline.defences.bit_depth import BitDepth
from brinkline.defences.members import GroupedLinear, InTurn
from brinkline.defences.reduction import PCA, MedianFilter
from brinkline.defences.specialists import Specialists
from brinkline.training.architectures import Standardise

# A class here keeps each argument of its constructor as an attribute of the same name, or else
# returns them from a method `constructor_arguments`. Arguments may be modules or lists of them.
_OWN_LAYERS: tuple[type[nn.Module], ...] = (BitDepth, MedianFilter, PCA, Standardise)
_OWN_LAYERS += (GroupedLinear, InTurn, Specialists)

_TORCH_LAYERS = """
    Linear Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d Identity Flatten Unflatten
    BatchNorm1d BatchNorm2d BatchNorm3d GroupNorm LayerNorm RMSNorm InstanceNorm1d InstanceNorm2d
    LocalResponseNorm MaxPool1d MaxPool2d MaxPool3d AvgPool1d AvgPool2d AvgPool3d AdaptiveAvgPool1d
    AdaptiveAvgPool2d AdaptiveAvgPool3d AdaptiveMaxPool1d AdaptiveMaxPool2d Dropout Dropout1d
    Dropout2d AlphaDropout ReLU ReLU6 LeakyReLU PReLU ELU CELU SELU GELU SiLU Mish Softplus Softsign
    Tanh Sigmoid Hardtanh Hardswish Hardsigmoid GLU Softmax LogSoftmax ZeroPad2d ConstantPad2d
    ReflectionPad2d ReplicationPad2d Upsample PixelShuffle PixelUnshuffle
"""
_FUNCTIONAL = """
    relu relu6 leaky_relu prelu elu celu selu gelu silu mish softplus softsign tanh sigmoid hardtanh
    hardswish hardsigmoid glu softmax log_softmax linear conv1d conv2d conv3d batch_norm group_norm
    layer_norm normalize max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool2d dropout dropout2d pad interpolate
    scaled_dot_product_attention
"""
_FUNCTIONS_AND_METHODS = """
    add sub mul div neg pow abs exp log sqrt rsqrt square sin cos sign round floor clamp clip
    maximum minimum where matmul bmm relu relu_ sigmoid tanh softmax log_softmax sum mean var std
    max min amax amin flatten unflatten reshape permute transpose squeeze unsqueeze chunk split
    unbind flip roll clone
"""
_ONLY_FUNCTIONS = "tensor cat concat stack einsum zeros_like ones_like rand_like randn_like"
_ONLY_METHODS = """
    view view_as size dim contiguous expand expand_as repeat float detach type_as
    to add_ mul_ sub_ div_
"""
_OPERATORS = "add sub mul truediv floordiv mod neg pow matmul getitem lt le gt ge eq ne"


def _named(owner: Any, prefix: str, names: str) -> dict[str, Any]:
    return {prefix + name: getattr(owner, name) for name in names.split()}


LAYERS: dict[str, type[nn.Module]] = {
    **_named(nn, "", _TORCH_LAYERS),
    **{layer.__name__: layer for layer in _OWN_LAYERS},
}
FUNCTIONS = {
    **_named(F, "functional.", _FUNCTIONAL),
    **_named(torch, "torch.", f"{_FUNCTIONS_AND_METHODS} {_ONLY_FUNCTIONS}"),
    **_named(operator, "operator.", _OPERATORS),
    **_named(torch.Tensor, "Tensor.", f"{_FUNCTIONS_AND_METHODS} {_ONLY_METHODS}"),
    **{
        f"Tensor.{name}": operator.attrgetter(name)
        for name in ("shape", "ndim", "T", "mT", "values", "device", "dtype")
    },
}
