"""The public names."""

from typing import TYPE_CHECKING

from brinkline import defences
from brinkline.adapt.tools import BPDA, EOT, Reparameterised
from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.evaluation.binarization import binarization_test
from brinkline.evaluation.certify import certify
from brinkline.evaluation.compare import Comparison, compare
from brinkline.evaluation.distance import distance
from brinkline.evaluation.evaluate import evaluate
from brinkline.evaluation.named import attack
from brinkline.evaluation.results import Distances, Found, Proofs, Radii, Result, Risk, load
from brinkline.evaluation.risk import risk
from brinkline.evaluation.smoothed import certify_smoothed, predict_smoothed
from brinkline.evaluation.storing.record import VERSION
from brinkline.evaluation.warning_signs import warning_signs
from brinkline.inputs.rejection import RejectBelow
from brinkline.training.folder import load_model
from brinkline.training.train import train

if TYPE_CHECKING:
    from brinkline.inputs.remote import RemoteModel
else:

    def __getattr__(name):
        """An HTTP client is slow to import, and few runs need one."""
        if name != "RemoteModel":
            raise AttributeError(name)
        from brinkline.inputs.remote import RemoteModel

        return RemoteModel


__version__ = VERSION
__all__ = [
    "BPDA",
    "EOT",
    "Comparison",
    "Distances",
    "Finding",
    "Found",
    "InputError",
    "Proofs",
    "Radii",
    "RejectBelow",
    "RemoteModel",
    "Reparameterised",
    "Result",
    "Risk",
    "__version__",
    "attack",
    "binarization_test",
    "certify",
    "certify_smoothed",
    "compare",
    "defences",
    "distance",
    "evaluate",
    "load",
    "load_model",
    "predict_smoothed",
    "risk",
    "train",
    "warning_signs",
]
