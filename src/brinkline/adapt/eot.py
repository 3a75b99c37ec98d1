"""Expectation over transformation: random models as their average."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from brinkline.core.model import Model


def mean_logits(model: Model, draws: int) -> Model:
    """Each draw is a call of its own, since some models draw once for a whole batch."""

    def forward(x: Tensor) -> Tensor:
        return torch.stack([model.forward(x) for _ in range(draws)]).mean(0)

    return replace(model, forward=forward, draws=model.draws * draws)


def vote_shares(model: Model, draws: int) -> Model:
    """How often each class is the answer. One lucky draw cannot fool this model."""

    def vote(x: Tensor) -> Tensor:
        scores = model.forward(x)
        votes = F.one_hot(scores.argmax(1), scores.shape[1]).to(scores)
        return votes.masked_fill(scores.isnan(), torch.nan)

    return mean_logits(replace(model, forward=vote), draws)
