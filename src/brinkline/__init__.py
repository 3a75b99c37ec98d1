"""How robust is a classifier, really?"""

from brinkline.adapt.tools import BPDA, EOT, Reparameterised
from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.evaluation.distance import distance
from brinkline.evaluation.evaluate import evaluate
from brinkline.evaluation.named import attack
from brinkline.evaluation.record import VERSION
from brinkline.evaluation.results import Distances, Found, Result, load
from brinkline.evaluation.signs import warning_signs
from brinkline.training.folder import load_model
from brinkline.training.train import train

__version__ = VERSION
__all__ = [
    "BPDA",
    "EOT",
    "Distances",
    "Finding",
    "Found",
    "InputError",
    "Reparameterised",
    "Result",
    "attack",
    "distance",
    "evaluate",
    "load",
    "load_model",
    "train",
    "warning_signs",
]
