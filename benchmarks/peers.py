"""Other libraries' attacks, and one way to score what they and brinkline return.

Beside the `bench` extra, run `pip install --no-deps adv-lib torchattacks`. The first asks for
visdom, which it only uses to draw plots, and the second pins an old requests.
"""

import argparse
import importlib
import sys
import time
import types

import numpy as np
import torch
from harness import Measured, measure
from torch import Tensor, nn

from brinkline.core.norms import NORMS
from brinkline.inputs.loading import load_model


def adversarial_library() -> types.ModuleType:
    """`adv_lib.attacks`, with an empty stand-in for the visdom that it imports at start."""
    sys.modules.setdefault("visdom", types.ModuleType("visdom"))
    return importlib.import_module("adv_lib.attacks")


def for_foolbox(model: nn.Module):
    import foolbox

    return foolbox.PyTorchModel(model, bounds=(0, 1), device="cpu")


def for_art(model: nn.Module, x: Tensor):
    from art.estimators.classification import PyTorchClassifier

    return PyTorchClassifier(
        model,
        nn.CrossEntropyLoss(),
        input_shape=tuple(x.shape[1:]),
        nb_classes=model(x[:1]).shape[1],
        clip_values=(0.0, 1.0),
        device_type="cpu",
    )


def options(description: str, rows: int) -> argparse.ArgumentParser:
    """Those that `subject` reads."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("model", help="as on brinkline's command line")
    parser.add_argument("data", help="an .npz with x and y")
    parser.add_argument("--rows", type=int, default=rows)
    parser.add_argument("--skip", type=int, default=0, help="images to pass over first")
    return parser


def subject(given: argparse.Namespace) -> tuple[nn.Module, Tensor, Tensor]:
    """The model and its rows, with torch on one thread."""
    torch.set_num_threads(1)
    return correct_rows(given.model, given.data, given.rows, given.skip)


def correct_rows(
    model_name: str, data_path: str, rows: int, skip: int = 0
) -> tuple[nn.Module, Tensor, Tensor]:
    """The model, and the first `rows` images after `skip` that it gets right, with labels."""
    # Frozen, or some peers would pay for the weights' gradients.
    model = load_model(model_name).eval().requires_grad_(False)
    window = slice(skip, skip + 4 * rows + 20)
    with np.load(data_path) as arrays:
        x, y = torch.from_numpy(arrays["x"][window]), torch.from_numpy(arrays["y"][window])
    x = x / 255 if x.dtype == torch.uint8 else x
    right = _answers(model, x) == y
    return model, x[right][:rows], y[right][:rows]


@torch.no_grad()
def _answers(model: nn.Module, x: Tensor) -> Tensor:
    return torch.cat([model(part).argmax(1) for part in x.split(128)])


def distances(
    model: nn.Module, x: Tensor, y: Tensor, examples, norm: str, targets: Tensor | None = None
) -> Tensor:
    """Per row, the size of the change, or inf if the example does not fool the model."""
    examples = torch.as_tensor(examples).detach().clamp(0, 1)
    answers = _answers(model, examples)
    fooled = answers != y if targets is None else answers == targets
    return NORMS[norm].size(examples - x).masked_fill(~fooled, torch.inf)


def steady_measure(model: nn.Module, action, seconds: float = 4.0) -> Measured:
    """The fastest of up to five runs within `seconds`, since short timings are noisy.

    The clock is the processor time, which on one thread leaves out only other programs' turns.
    """
    runs = [measure(model, action, time.process_time)]
    while len(runs) < 5 and sum(run.seconds for run in runs) + runs[0].seconds < seconds:
        runs.append(measure(model, action, time.process_time))
    return min(runs, key=lambda run: run.seconds)


def median(values: Tensor) -> float:
    """The mean of the two middle values, where `torch.median` takes the lower."""
    return float(np.median(values.numpy()))
