"""The attack that makes its examples on other models, which the user names."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch import Tensor

from brinkline.attacks.queries import transfer as transferring
from brinkline.attacks.queries.oracle import Oracle
from brinkline.core.errors import InputError
from brinkline.core.model import Model
from brinkline.evaluation.preparing.setting import Setting
from brinkline.evaluation.preparing.surrogate import declared_twin, read_surrogate
from brinkline.inputs.borrowing import in_eval_mode, on_device
from brinkline.training.folder import load_model

Search = Callable[[Oracle], None]


def transfer(setting: Setting, *, sources: Any = None, tries: int = 1, steps: int = 20) -> Search:
    """`sources` is a model or a list of models, in any form. Their gradients are averaged."""
    # The model's own twin is no other model, so only a surrogate that the user names counts.
    given = None if setting.options.get("surrogate") is None else setting.given
    if sources is None and given is None:
        raise InputError("transfer needs models to make its examples on: give sources= (--sources)")
    named = sources.split(",") if isinstance(sources, str) else sources
    named = named if isinstance(named, list | tuple) else [named] * (named is not None)
    trust_code = setting.options.get("trust_code", False)
    networks = [on_device(load_model(one, trust_code=trust_code), setting.device) for one in named]

    def search(oracle: Oracle) -> None:
        with ExitStack() as borrowed:
            for network in networks:
                borrowed.enter_context(in_eval_mode(network))
            models = [_read_source(setting, network, oracle.problem.x[:4]) for network in networks]
            models += [] if given is None else [given.model]
            if not models or not all(model.differentiable for model in models):
                raise InputError("every source of a transfer must give gradients")
            transfer_from(oracle, models, tries, steps)

    return search


def transfer_from(oracle: Oracle, sources: list[Model], tries: int, steps: int) -> None:
    with oracle.stage("transfer"):
        transferring.transfer(oracle, sources, tries, steps)


def _read_source(setting: Setting, network: Any, rows: Tensor) -> Model:
    classifier = setting.classifier.with_network(network)
    classifier = replace(classifier, dtype=getattr(network, "precision", classifier.dtype))
    classifier = declared_twin(classifier, setting.device) or classifier
    meter, reject = setting.single_draw.meter, setting.options.get("reject")
    return read_surrogate(classifier, setting.logits, meter, rows, reject, None, "labels").model
