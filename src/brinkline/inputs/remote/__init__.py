"""A classifier behind the Open Inference Protocol, as Triton, KServe and MLServer serve it."""

from brinkline.inputs.remote.model import RemoteModel

__all__ = ["RemoteModel"]
