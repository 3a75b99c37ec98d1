"""An ONNX file: onnxruntime is the judge, and a checked torch twin gives the gradients."""

import hashlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from brinkline.core.errors import InputError
from brinkline.core.findings import Finding
from brinkline.inputs.extras import needing_extra
from brinkline.inputs.formats.batches import for_any_batch, in_batches
from brinkline.inputs.formats.program import Operation, Unsupported, difference, probe_rows

_INPUT_TYPES = {
    "tensor(float)": torch.float32,
    "tensor(double)": torch.float64,
    "tensor(float16)": torch.float16,
    "tensor(uint8)": torch.uint8,
}
_TOLERANCE, _COARSE_TOLERANCE = 2e-4, 5e-2
_SIZES_TO_TRY = (32, 3, 1, 224, 28, 64, 299)  # for dimensions that the file leaves open


class OnnxModel:
    def __init__(self, path: Path) -> None:
        # onnxruntime reports its use over the network unless it is told not to.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        with needing_extra("onnx"):
            import onnx
            import onnxruntime
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        # Its idle threads would take the cores from the searches.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            stored = onnx.load(path, format="protobuf")
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # each library has kinds of its own
            raise InputError(f"{path} cannot be read as an ONNX model: {error}") from error
        self.findings: list[Finding] = []
        self._read_signature(path)
        digest = hashlib.sha256(path.read_bytes())
        for tensor in stored.graph.initializer:  # these may come from other files
            digest.update(tensor.raw_data)
        self.fingerprint = digest.hexdigest()
        self.surrogate: nn.Module | None = None
        self.exact_module: nn.Module | None = None
        try:
            self._convert(stored)
        except Exception as error:  # a translation may fail in any way, and the model still runs
            reason = error if isinstance(error, Unsupported) else f"it failed with {error!r}"
            message = (
                f"The ONNX file could not be converted to torch: {reason}. "
                "It is attacked with queries alone, without gradients."
            )
            self.findings.append(Finding("onnx-not-converted", message))

    def __call__(self, x: Tensor) -> Tensor:
        x = x.detach().cpu()
        if self._dtype is torch.uint8:
            x = (x * 255).round().clamp(0, 255)
        return in_batches(self._run, self._batch, x.to(self._dtype))

    def _run(self, x: Tensor) -> Tensor:
        (output,) = self._session.run([self._output], {self._input: x.contiguous().numpy()})
        if isinstance(output, list):  # one map from class to score for each row
            output = np.array([list(row.values()) for row in output], np.float32)
        return torch.from_numpy(output)

    def _read_signature(self, path: Path) -> None:
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or inputs[0].type not in _INPUT_TYPES or len(inputs[0].shape) == 1:
            held = ", ".join(f"{one.name}: {one.type} {one.shape}" for one in inputs)
            raise InputError(f"{path} must take one batch of floats or bytes; it takes {held}")
        self._input, self._dtype = inputs[0].name, _INPUT_TYPES[inputs[0].type]
        sizes = [n if isinstance(n, int) and n > 0 else None for n in inputs[0].shape]
        self._batch, self.input_shape = next(iter(sizes), None), tuple(sizes[1:])
        self.takes_unit_range = self._dtype is torch.uint8
        if self.takes_unit_range:
            self.findings.append(Finding("input", "The model takes bytes: 0..1 is fed as 0..255."))
        outputs = self._session.get_outputs()
        scores = [one.name for one in outputs if "float" in one.type or "double" in one.type]
        names = scores or [one.name for one in outputs]
        chosen = [name for name in names if name.lower() in ("logits", "probabilities", "scores")]
        self._output = (chosen or names)[0]
        if len(outputs) > 1:
            others = [one.name for one in outputs]
            message = f"Of the model's outputs {others}, {self._output!r} was read as its scores."
            self.findings.append(Finding("input", message))

    def _convert(self, stored: Any) -> None:
        from brinkline.inputs.formats.onnx.graph import convert, rounds

        program = convert(stored, self._input, self._output)
        rows, expected = self._probe()
        twin = for_any_batch(program, self._batch, self.input_shape, rows.dtype)
        if self._dtype is torch.uint8:
            twin = nn.Sequential(Operation(lambda x: x * 255), twin)
        is_coarse = self._dtype is torch.float16
        is_coarse |= any(map(rounds, (stored.graph, *stored.functions)))
        with torch.no_grad():
            error = difference(twin(rows), expected)
        if not error <= (_COARSE_TOLERANCE if is_coarse else _TOLERANCE):
            raise Unsupported(f"its outputs differ from onnxruntime's by {error:.2%}")
        twin.input_shape = self.input_shape  # type: ignore[assignment]
        self.surrogate = twin.eval()
        self.exact_module = None if is_coarse or self._dtype is torch.uint8 else twin

    def _probe(self) -> tuple[Tensor, Tensor]:
        """Rows that the model takes, and its outputs."""
        for shape in itertools.islice(self._shapes(), 64):
            rows = probe_rows(4, shape, torch.promote_types(self._dtype, torch.float32))
            if self._dtype is torch.uint8:
                rows = (rows.clamp(0, 1) * 255).round() / 255
            try:
                return rows, self(rows)
            except Exception:  # onnxruntime's errors have no common base
                continue
        raise Unsupported("no input was found to check the conversion on")

    def _shapes(self) -> Iterator[tuple[int, ...]]:
        choices = [_SIZES_TO_TRY if size is None else [size] for size in self.input_shape]
        for shape in itertools.product(*choices) if choices else ():
            if self.input_shape[-2:] != (None, None) or shape[-1] == shape[-2]:
                yield shape
