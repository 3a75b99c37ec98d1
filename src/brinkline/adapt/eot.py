"""Expectation over transformation: random models as their average."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from brinkline.core.model import Model
from brinkline.core.rows import indices
from brinkline.inputs.borrowing import own_process_state

FRESH_DRAWS = 200
_GLANCE = 8  # draws that tell whether a row's answer varies
_STEADY_SHARE = 8  # a row whose answer does not gets this many times fewer draws


def mean_logits(model: Model, draws: int) -> Model:
    """Each draw is a call of its own, since some models draw once for a whole batch."""

    def forward(x: Tensor) -> Tensor:
        return torch.stack([model.forward(x) for _ in range(draws)]).mean(0)

    return replace(model, forward=forward, draws=model.draws * draws)


def with_fixed_draws(model: Model, seed: int = 0) -> Model:
    """The same draws on every call of one batch size, and no gradient."""

    def forward(x: Tensor) -> Tensor:
        with own_process_state(seed):
            return model.forward(x)

    return replace(model, forward=forward)


def vote_shares(model: Model, draws: int) -> Model:
    """How often each class is the answer. One lucky draw cannot fool this model.

    A first glance decides how many draws each row needs. It does not vote, or it would bias them.
    """
    fewest = max(draws // _STEADY_SHARE, min(draws, 4))

    def count(x: Tensor, draws: int) -> Tensor:
        def vote(scores: Tensor) -> Tensor:
            votes = F.one_hot(scores.argmax(1), scores.shape[1]).to(scores)
            return votes.masked_fill(scores.isnan(), torch.nan)

        return torch.stack([vote(model(x)) for _ in range(draws)]).sum(0)

    def forward(x: Tensor) -> Tensor:
        glance = max(_GLANCE, draws // 12)
        varies = indices(count(x, glance).amax(1) != glance)
        shares = count(x, fewest)
        if len(varies) and draws > fewest:
            shares[varies] = (shares[varies] + count(x[varies], draws - fewest)) * (fewest / draws)
        return shares / fewest

    return replace(model, forward=forward, draws=0, votes=True)  # the inner calls count themselves
