"""Every recipe that users can ask for by name.

A recipe takes a job, then its own options as keywords, whose annotations are used to check them.
It returns a module made of the job's networks and the layers in `vocabulary`.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.defences.bit_depth import BitDepth
from brinkline.defences.fitting import Step
from brinkline.defences.reduction import PCA, MedianFilter
from brinkline.inputs.outputs import Form
from brinkline.training.adversarial import adversarial
from brinkline.training.blueprint import has_channels_last
from brinkline.training.job import Job
from brinkline.training.noise import noise
from brinkline.training.specialists import specialists

_USUAL_COMPONENTS = 50


def standard(job: Job) -> nn.Module:
    return job.fit(job.new_network())


def distillation(job: Job, *, temperature: float = 100.0) -> nn.Module:
    """Papernot et al. (2016): a student learns a teacher's soft labels, both at `temperature`."""
    if temperature == 0:
        raise InputError("temperature must be above zero")
    if job.blueprint.reader.form not in (Form.LOGITS, Form.ONE_LOGIT):
        raise InputError("distillation needs logits: take the softmax off the architecture")

    def loss(network: nn.Module, batch: Sequence[Tensor], step: Step) -> Tensor:
        return F.cross_entropy(job.logits(network, batch[0]) / temperature, batch[1])

    teacher, student = job.new_network(), job.new_network()
    job.fit(teacher, partial(loss, teacher), stage="Teacher")
    soft = job.by_batch(lambda x: (job.logits(teacher, x) / temperature).softmax(1), job.x)
    return job.fit(student, partial(loss, student), (job.x, soft), stage="Student")


def pca(job: Job, *, components: int | None = None) -> nn.Module:
    usual = min(_USUAL_COMPONENTS, -(-job.x[0].numel() // 2), len(job.x))
    return _behind(job, PCA.of(job.x, components or usual))


def binarisation(job: Job) -> nn.Module:
    return squeezing(job, bits=1, median=1)


def squeezing(job: Job, *, bits: int = 4, median: int | None = None) -> nn.Module:
    """Xu et al. (2018). `median` is the filter's side: 2 for images if not given, 1 for none."""
    least, most = job.x.aminmax()
    if least < -1e-6 or most > 1 + 1e-6:
        raise InputError(f"fewer bits need data in 0..1, and this spans {least:g} to {most:g}")
    median = median or (2 if job.x.ndim == 4 else 1)
    if median == 1:
        return _behind(job, BitDepth(bits))
    channels_last = has_channels_last(job.x)
    if job.x.ndim != 4 or median > min(job.x.shape[1:3] if channels_last else job.x.shape[2:]):
        raise InputError(f"a median of side {median} needs images, at least as large as that")
    return _behind(job, BitDepth(bits), MedianFilter(median, channels_last))


def _behind(job: Job, *reductions: nn.Module) -> nn.Module:
    return job.fit(nn.Sequential(*reductions, job.new_network()).to(job.device))


RECIPES: dict[str, Callable[..., nn.Module]] = {
    "standard": standard,
    "adversarial": adversarial,
    "distillation": distillation,
    "noise": noise,
    "pca": pca,
    "binarisation": binarisation,
    "squeezing": squeezing,
    "specialists": specialists,
}
