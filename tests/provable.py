"""Small random nets that between them use every proof rule, and an exact solver for dense ones."""

from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import LinearConstraint, milp
from torch import nn

SHAPE = (2, 7, 6)


class Through(nn.Module):
    """`step(x, *layers)`."""

    def __init__(self, step, *layers):
        super().__init__()
        self.step, self.layers = step, nn.ModuleList(layers)

    def forward(self, x):
        return self.step(x, *self.layers)


def _conv(inputs=4, outputs=4, kernel=3, padding=1, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=padding, **options)


def _norm(kind=nn.BatchNorm2d, width=4):
    layer = kind(width)
    for values in (layer.weight, layer.bias, layer.running_mean):
        values.data.normal_()
    layer.running_var.uniform_(0.5, 2)
    return layer


def _written_in_place(x, conv):
    out = torch.zeros(len(x), 6, *x.shape[2:], dtype=x.dtype)
    top = out[:, :4]
    top += conv(x)
    out[:, 3:] = x[:, 1:] - 0.1
    top.mul_(-2)
    out[:, :, 1::2].relu_()
    return out


def _widened(x, conv):
    return conv(x) + F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 1, 1))


MIDDLES = {
    "strided": lambda: [_conv(kernel=4, stride=2), nn.ReLU(), _conv(kernel=2, padding=0)],
    "dilated groups": lambda: [_conv(kernel=(2, 3), padding=(2, 0), dilation=(2, 1), groups=2)],
    "padding modes": lambda: [_conv(padding_mode="reflect"), _conv(padding_mode="circular")],
    "uneven padding": lambda: [nn.ConstantPad2d((2, -1, 0, 1), 0.3), _conv(padding=0, stride=3)],
    "batch norm": lambda: [_conv(), _norm(), nn.ReLU(inplace=True), nn.Dropout(), _norm()],
    "average": lambda: [nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False)],
    "adaptive average": lambda: [nn.AdaptiveAvgPool2d((3, 4)), nn.ReLU(), nn.AdaptiveAvgPool2d(1)],
    "max": lambda: [nn.MaxPool2d(2), _conv()],
    "padded max": lambda: [nn.MaxPool2d(3, 2, 1, dilation=(1, 2), ceil_mode=True)],
    "adaptive max": lambda: [nn.AdaptiveMaxPool2d((3, 2)), Through(lambda x: x.amax(2))],
    "residual": lambda: [
        Through(lambda x, a, b, c: b(a(x).relu()) + x - c(x), _conv(), _conv(), _conv(4, 4, 1, 0))
    ],
    "shortcut": lambda: [Through(_widened, _conv(4, 6, stride=2))],
    "concatenation": lambda: [
        Through(lambda x, a: torch.cat([a(x).relu(), x, torch.ones_like(x[:, :1])], 1), _conv())
    ],
    "slicing": lambda: [Through(lambda x: x[:, [3, 0, 0], 1:-1:2].flip(3).roll(1, 2))],
    "reshapes": lambda: [
        Through(lambda x: x.permute(0, 2, 3, 1)),
        nn.Linear(4, 3),
        nn.ReLU(),
        Through(lambda x: x.reshape(len(x), 6, -1).sum(1) - x.mean((1, 2, 3))[:, None]),
    ],
    "signal": lambda: [nn.Flatten(2), nn.Conv1d(4, 3, 5, 2, 2), nn.ReLU(), nn.MaxPool1d(3)],
    "resizing": lambda: [nn.Upsample((5, 8), mode="bilinear"), nn.Upsample(scale_factor=2)],
    "in place": lambda: [Through(_written_in_place, _conv())],
    "sigmoid": lambda: [_conv(), Through(lambda x: (8 * x).sigmoid()), _conv()],
    "tanh": lambda: [_conv(), Through(lambda x: torch.tanh(1 - x / 0.2)), _conv()],
    "leaky": lambda: [_conv(), nn.LeakyReLU(0.2), _conv(), nn.PReLU(4, -0.5)],
    "clamps": lambda: [
        _conv(),
        nn.Hardtanh(-0.1, 0.2),
        Through(lambda x: torch.minimum(x.abs(), F.relu6(40 * x) - 0.1).clamp(max=0.1)),
    ],
}


def net_with(middle, seed=0, classes=3):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        mean = torch.tensor([0.4, 0.6]).view(2, 1, 1)
        start = [Through(lambda x: (x - mean) / 0.25), _conv(2), nn.ReLU()]
        body = nn.Sequential(*start, *MIDDLES[middle](), nn.ReLU(), nn.Flatten()).eval()
        width = body(torch.zeros(1, *SHAPE)).shape[1]
        return body.extend([nn.Linear(width, 8), nn.ReLU(), nn.Linear(8, classes)])


def random_layer(draw):
    """On four channels, with every option at random. `draw` is a `random.Random`."""
    pick = draw.choice

    def pair(least, most):
        return draw.randint(least, most), draw.randint(least, most)

    def flag():
        return pick([True, False])

    mode = pick(["zeros", "zeros", "reflect", "replicate", "circular"])
    stride, groups, alpha = pick([None, pair(1, 3)]), pick([1, 2, 4]), pick([2, -0.5])
    join, size = pick([torch.add, torch.sub, torch.rsub]), pair(1, 9)
    kinds = [
        lambda: nn.Conv2d(4, 4, pair(1, 4), pair(1, 3), pair(0, 3), pair(1, 2), groups, flag()),
        lambda: nn.Conv2d(4, 4, pair(1, 4), 1, "same", pair(1, 2), padding_mode=mode),
        lambda: nn.AvgPool2d(pair(2, 4), stride, pair(0, 1), flag(), flag(), pick([None, 3, -2])),
        lambda: nn.MaxPool2d(pair(2, 3), stride, pair(0, 1), pair(1, 2), ceil_mode=flag()),
        lambda: nn.ConstantPad2d((*pair(-1, 3), *pair(-1, 3)), 0.2),
        lambda: pick([nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d])(size),
        lambda: nn.Upsample(size, mode=pick(["nearest", "nearest-exact"])),
        lambda: nn.Upsample(scale_factor=pick([0.6, 1.3]), mode="bilinear", align_corners=flag()),
        lambda: Through(lambda x, conv: join(x, conv(x).relu(), alpha=alpha), _conv()),
    ]
    return pick(kinds)()


def dense_net(*widths, seed=0, activation=nn.ReLU):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        net = nn.Sequential()
        for inputs, outputs in pairwise(widths):
            layer = nn.Linear(inputs, outputs)
            layer.weight.data.normal_(std=2 / inputs**0.5)
            layer.bias.data -= 0.5 * layer.weight.data.sum(1)
            net.extend([layer, activation()])
        return net[:-1].eval()


def exact_margin(net, row, label, rival, eps):
    """The lowest margin of a dense ReLU net within Linf `eps`, by a mixed-integer programme."""
    layers = [(e.weight.detach().double().numpy(), e.bias.detach().numpy()) for e in net[::2]]
    low, high = (list((row.double() + side).clamp(0, 1).numpy()) for side in (-eps, eps))
    size, earlier = len(low) + 2 * sum(len(bias) for _, bias in layers[:-1]), list(range(len(low)))
    unit, rules, is_whole = np.eye(size), [], np.zeros(size)
    for weights, biases in layers[:-1]:
        outputs = []
        for weight, bias in zip(weights, biases, strict=True):
            ends = np.array([low, high])[:, earlier] * weight
            least, most = min(ends.min(0).sum() + bias, 0), max(ends.max(0).sum() + bias, 0)
            output, is_on, z = unit[len(low)], unit[len(low) + 1], weight @ unit[earlier]
            rules += [
                LinearConstraint(output - z, lb=bias),
                LinearConstraint(output - z - least * is_on, ub=bias - least),
                LinearConstraint(output - most * is_on, ub=0),
            ]
            outputs.append(len(low))
            is_whole += is_on
            low, high = [*low, 0, 0], [*high, most, 1]
        earlier = outputs
    weights, biases = layers[-1]
    cost = (weights[label] - weights[rival]) @ unit[earlier]
    found = milp(cost, integrality=is_whole, bounds=(low, high), constraints=rules)
    return found.fun + biases[label] - biases[rival]
