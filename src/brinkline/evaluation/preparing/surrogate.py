"""Choose the model that the searches run on."""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from brinkline.adapt.tools import EOT
from brinkline.core.errors import InputError
from brinkline.core.model import Meter, Model
from brinkline.inputs.borrowing import on_device
from brinkline.inputs.classifier import Classifier, Logits, gives_gradients
from brinkline.inputs.outputs import Form, Reader
from brinkline.search.cheap_passes import faster_copies, fitting_batch_size, keep_freed_memory


def build_surrogate(
    classifier: Classifier, reader: Reader, meter: Meter, sample: Tensor, batch_size: int | None
) -> tuple[Logits, Model]:
    """The fastest copy that agrees with the user's network, or else that network itself."""
    chosen = Logits(classifier, reader)

    def try_out(network: nn.Module) -> None:
        with suppress(InputError):
            Model(classifier.with_network(network), meter).scores(sample[:1])

    for network in faster_copies(classifier.network, try_out):
        candidate = classifier.with_network(network)
        if _agrees(candidate, chosen, meter, sample):
            chosen = Logits(candidate, reader)
            break
    surrogate = Model(chosen, meter, gives_gradients(chosen, sample[:1], meter))
    surrogate.scripted = isinstance(classifier.network, nn.Module) and any(
        isinstance(part, torch.jit.ScriptModule) for part in classifier.network.modules()
    )
    meter.batch_size = batch_size or fitting_batch_size(surrogate, sample[:1])
    keep_freed_memory()
    return chosen, surrogate


def declared_twin(classifier: Classifier, device: torch.device) -> Classifier | None:
    """A model from outside torch may bring a module that computes the same function."""
    twin = getattr(classifier.network, "surrogate", None)
    if isinstance(classifier.network, nn.Module) or not isinstance(twin, nn.Module):
        return None
    return classifier.with_network(on_device(twin, device))


@dataclass(frozen=True)
class GivenSurrogate:
    model: Model
    is_exact: bool  # its forward pass is the model's, so that only its gradient differs


def read_surrogate(
    classifier: Classifier,
    own: Logits,
    meter: Meter,
    sample: Tensor,
    reject: int | None,
    batch_size: int | None,
    access: str,
) -> GivenSurrogate:
    """The user's surrogate, with its scores laid out as the model's are."""
    if is_paid := access != "gradients":
        meter = Meter(meter.batch_size)  # its passes are no queries
    try:
        reader = Reader.of(Model(classifier, meter).scores(sample), own.reader.classes)
    except InputError as error:
        raise InputError(f"in the surrogate, {error}") from error
    lacks_reject = reject is not None and reader.classes == own.reader.classes - 1
    unnamed = own.reader.form is Form.LABELS and reader.classes > own.reader.classes
    if reader.classes != own.reader.classes and not (lacks_reject or unnamed):
        raise InputError(
            f"the surrogate scores {reader.classes} classes, and the model {own.reader.classes}"
        )
    fitting = meter.batch_size
    logits, model = build_surrogate(classifier, reader, meter, sample, batch_size)
    meter.batch_size = min(meter.batch_size, fitting)

    def forward(x: Tensor) -> Tensor:
        scores = logits(x)
        laid_out = scores if reader.form is Form.LABELS else own.reader.inner_logits(scores, reject)
        assert laid_out is not None
        return laid_out

    network = classifier.network
    draws = network.draws if isinstance(network, EOT) else 1
    is_exact = not is_paid and reader == own.reader
    is_exact = is_exact and _agrees(classifier, own, meter, sample)
    return GivenSurrogate(replace(model, forward=forward, draws=draws), is_exact)


def _agrees(candidate: Classifier, original: Logits, meter: Meter, sample: Tensor) -> bool:
    """By the spread of the logits, since an offset or a softmax would hide a difference."""
    rounding = 16 * torch.finfo(original.classifier.dtype).eps
    is_half = original.classifier.dtype.itemsize < 4  # small probabilities are lost

    def outputs(classifier: Classifier) -> Tensor:
        model = Model(classifier if is_half else Logits(classifier, original.reader), meter)
        # A random network makes the same draws both times.
        with torch.random.fork_rng([sample.device] if sample.is_cuda else [], device_type="cuda"):
            return model.scores(sample).double().nan_to_num(0, 0, 0)

    try:
        expected, found = outputs(original.classifier), outputs(candidate)
    except InputError:
        return False
    tolerance = 1e-3 * (expected.max() - expected.min()) + rounding * expected.abs().max()
    return bool((found - expected).abs().max() <= tolerance)
