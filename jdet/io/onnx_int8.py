"""An ONNX model in int8, as QuantizeLinear and DequantizeLinear pairs."""

import numpy as np
import onnx


def quantized(model: onnx.ModelProto, images: np.ndarray) -> onnx.ModelProto:
    raise NotImplementedError
