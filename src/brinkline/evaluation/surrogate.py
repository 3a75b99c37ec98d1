"""Choose the model that the searches run on."""

from contextlib import suppress

import torch
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.core.model import Meter, Model
from brinkline.inputs.classifier import Classifier, Logits, gives_gradients
from brinkline.inputs.outputs import Reader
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
        if _agrees(candidate, classifier, meter, sample):
            chosen = Logits(candidate, reader)
            break
    surrogate = Model(chosen, meter, gives_gradients(chosen, sample[:1], meter))
    surrogate.scripted = isinstance(classifier.network, nn.Module) and any(
        isinstance(part, torch.jit.ScriptModule) for part in classifier.network.modules()
    )
    meter.batch_size = batch_size or fitting_batch_size(surrogate, sample[:1])
    keep_freed_memory()
    return chosen, surrogate


def _agrees(candidate: Classifier, original: Classifier, meter: Meter, sample: Tensor) -> bool:
    def outputs(classifier: Classifier) -> Tensor:
        # A random network makes the same draws both times.
        with torch.random.fork_rng([sample.device] if sample.is_cuda else [], device_type="cuda"):
            return Model(classifier, meter).scores(sample).double().nan_to_num()

    try:
        expected, found = outputs(original), outputs(candidate)
    except InputError:
        return False
    tolerance = max(1e-3, 16 * torch.finfo(original.dtype).eps) * expected.abs().max()
    return bool((found - expected).abs().max() <= tolerance)
