"""Runs a QONNX model in qonnx's own executor, as a second opinion on nearfab's reading of it."""

import logging
import warnings
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

log = logging.getLogger(__name__)


def qonnx_outputs(model: onnx.ModelProto, inputs: NDArray[Any]) -> NDArray[np.float32] | None:
    """One row for each input, which is reshaped to the model's. None if qonnx cannot run it."""
    from qonnx.core.modelwrapper import ModelWrapper
    from qonnx.core.onnx_exec import execute_onnx
    from qonnx.transformation.infer_shapes import InferShapes

    try:
        with warnings.catch_warnings(action="ignore"):
            wrapped = ModelWrapper(model.SerializeToString())
            (source,) = (e for e in wrapped.graph.input if wrapped.get_initializer(e.name) is None)
            batch, *dims = wrapped.get_tensor_shape(source.name)
            shape = (batch or 1, *(dims if all(dims) else inputs.shape[1:]))
            wrapped.set_tensor_shape(source.name, shape)
            if not wrapped.check_all_tensor_shapes_specified():
                del wrapped.graph.value_info[:]
                wrapped.graph.output[0].type.tensor_type.ClearField("shape")
                wrapped = wrapped.transform(InferShapes())
            rows = []
            for start in range(0, len(inputs), shape[0]):
                fed = np.resize(inputs[start : start + shape[0]], shape).astype(np.float32)
                (result,) = execute_onnx(wrapped, {source.name: fed}).values()
                rows.append(result.reshape(shape[0], -1))
    except Exception as error:  # qonnx raises bare Exceptions.
        log.warning("qonnx cannot run the model, so it was not compared with it: %s", error)
        return None
    return np.concatenate(rows)[: len(inputs)]
