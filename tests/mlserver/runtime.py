"""A linear classifier as an MLServer runtime. It runs in MLServer's environment."""

import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Linear(MLModel):
    async def predict(self, payload):
        layer = self.settings.parameters.extra
        rows = NumpyCodec.decode_input(payload.inputs[0])
        scores = rows @ np.array(layer["weight"]).T + layer["bias"]
        outputs = {"predict": scores.argmax(1), "decision_function": scores}
        names = [output.name for output in payload.outputs or []] or ["predict"]
        encoded = [NumpyCodec.encode_output(name, outputs[name]) for name in names]
        return InferenceResponse(model_name=self.name, outputs=encoded)
