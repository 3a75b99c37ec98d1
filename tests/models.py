"""Small models whose true robustness is known."""

import torch
from torch import nn


def linear_model(features=24, classes=5, seed=0):
    """A linear classifier, centred so that every class wins somewhere near the middle of 0..1."""
    generator = torch.Generator().manual_seed(seed)
    layer = nn.utils.skip_init(nn.Linear, features, classes)
    with torch.no_grad():
        layer.weight.copy_(torch.randn(classes, features, generator=generator))
        layer.bias.copy_(-0.5 * layer.weight.sum(1))
    return nn.Sequential(nn.Flatten(), layer).eval()


def rows_for(model, rows=60, seed=0, shape=None, low=0.0, high=1.0):
    """Random rows, labelled with the model's own answers."""
    generator = torch.Generator().manual_seed(seed + 1000)
    x = low + (high - low) * torch.rand(
        rows, *(shape or [model[-1].in_features]), generator=generator
    )
    with torch.no_grad():
        return x, model(x).argmax(1)


def lowest_margins(model, x, y, norm, eps, bounds=(0.0, 1.0)):
    """Per row and class, the exact minimum of the margin over ball and box."""
    weight, bias = model[-1].weight.detach().double(), model[-1].bias.detach().double()
    x = x.flatten(1).double()
    logits = x @ weight.T + bias
    pull = weight[None] - weight[y][:, None]
    room = torch.where(pull > 0, (bounds[1] - x)[:, None], (x - bounds[0])[:, None])
    if norm == "linf":
        moves = torch.minimum(room, torch.as_tensor(eps).double())
    else:
        # The best change is the pull, scaled until it fills the ball and cut off by the box.
        low, high = torch.zeros(*pull.shape[:2], 1).double(), torch.full((), 1e6).double()
        for _ in range(60):
            middle = (low + high) / 2
            fits = torch.minimum(room, middle * pull.abs()).norm(dim=2, keepdim=True) <= eps
            low, high = torch.where(fits, middle, low), torch.where(fits, high, middle)
        moves = torch.minimum(room, low * pull.abs())
    margins = logits.gather(1, y[:, None]) - logits - (moves * pull.abs()).sum(2)
    return margins.scatter(1, y[:, None], torch.inf)


def truly_broken(model, x, y, norm, eps, bounds=(0.0, 1.0)):
    return lowest_margins(model, x, y, norm, eps, bounds).amin(1) < 0


def true_distance(model, x, y, norm, bounds=(0.0, 1.0)):
    """Per row, the smallest Linf or L2 change within the box that alters the answer."""
    low, high = torch.zeros(len(x), 1, 1).double(), torch.full((len(x), 1, 1), 20.0).double()
    for _ in range(32):
        middle = (low + high) / 2
        broken = truly_broken(model, x, y, norm, middle, bounds).view(-1, 1, 1)
        low, high = torch.where(broken, low, middle), torch.where(broken, middle, high)
    return high.flatten()


def small_cnn(seed=0, classes=4):
    """An untrained net for (3, 8, 8) images."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return nn.Sequential(
            nn.Conv2d(3, 6, 4, stride=2, padding=1),
            nn.BatchNorm2d(6),
            nn.ReLU(),
            nn.Dropout(0.3),
            nn.Flatten(),
            nn.Linear(6 * 4 * 4, classes),
        ).eval()


class Wrapped(nn.Module):
    """`after(model(before(x)))`, for giving a model awkward habits."""

    def __init__(self, model, before=lambda x: x, after=lambda logits: logits):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, x):
        return self.after(self.model(self.before(x)))
