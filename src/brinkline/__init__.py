"""How robust is a classifier, really?"""

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.evaluation.evaluate import evaluate
from brinkline.evaluation.named import attack
from brinkline.evaluation.record import VERSION
from brinkline.evaluation.results import Found, Result, load

__version__ = VERSION
__all__ = ["Finding", "Found", "InputError", "Result", "attack", "evaluate", "load"]
