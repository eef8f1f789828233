"""Reads .keras and .h5 files, from Keras 3 or Keras 2, without running any code from them.

The file's description of its layers is checked first, before TensorFlow is even imported. Keras
then builds only what passed: known layers, less everything that serves training alone.
"""

import importlib
import inspect
import json
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nearfab.core.errors import BadInput
from nearfab.core.onnx.importer import check_node_count, naming
from nearfab.core.onnx.tracer import MAX_TOTAL_VALUES
from nearfab.nn.freeze import CONTAINERS
from nearfab.nn.freeze.rules import RULES, operation_kind, unsupported

_TRAINING_ONLY = ("_initializer", "_regularizer", "_constraint", "compile_config")
_PLAIN_DATA = ("__keras_tensor__", "__tuple__", "__numpy__", "__tensor__", "TensorShape")
_PRUNING = ("PruneLowMagnitude", "ConstantSparsity", "PolynomialDecay")
"""tfmot's wrapper and its schedules, in a model that was saved without `strip_pruning`."""
_MAX_DESCRIPTION_BYTES = 1 << 26
_MOST_WEIGHTS_A_BYTE = 32
"""Far more than a file of pruned weights holds after it was zipped again."""
_FUNCTION_MODULES = ("builtins", "keras.activations")
_LAYER_MODULES = (
    "keras",
    "keras.layers",
    "keras.layers.experimental.preprocessing",
    "keras.src.engine.functional",
    "keras.src.layers.core.tf_op_layer",
    "keras.src.models.functional",
    "keras.src.ops.nn",
    "keras.src.ops.numpy",
    "nearfab.nn.layers",
    "tensorflow_model_optimization.python.core.sparsity.keras.pruning_wrapper",
)


def load_keras(path: Path) -> Any:
    """The model in float32, built by the generation of Keras that saved it."""
    version, config = _description(path)
    with naming(path):
        check_node_count(_layer_count(config))
    import nearfab.nn.layers  # noqa: F401  (registers ResponseNorm)

    library = importlib.import_module("tf_keras" if version.startswith("2.") else "keras")
    most = min(path.stat().st_size * _MOST_WEIGHTS_A_BYTE, MAX_TOTAL_VALUES)
    try:
        with _weight_limit(library.layers.Layer, most):
            return _built(version, config, path)
    except Exception as error:  # Keras raises every kind on a damaged file.
        raise _unreadable(path, error) from None


def _built(version: str, config: dict[str, Any], path: Path) -> Any:
    if f'"{_PRUNING[0]}"' in json.dumps(config):
        return _without_pruning(config, path)
    if version.startswith("2."):
        import tf_keras

        model = tf_keras.models.model_from_json(json.dumps(config))
    elif zipfile.is_zipfile(path):
        from keras.saving import deserialize_keras_object

        model = deserialize_keras_object(config, safe_mode=True)
    else:
        from keras.src.legacy.saving.saving_utils import model_from_config

        model = model_from_config(config)
    model.load_weights(str(path))
    _ = model.inputs
    return model


def _layer_count(item: Any) -> int:
    if isinstance(item, list):
        return sum(map(_layer_count, item))
    if not isinstance(item, dict):
        return 0
    is_layer = isinstance(item.get("config"), dict) and "name" in item["config"]
    return is_layer + _layer_count(list(item.values()))


@contextmanager
def _weight_limit(layer_class: Any, most: int) -> Iterator[None]:
    """Keras fills every weight that a file declares before it looks at those that it holds.

    Their shapes follow from the whole graph, and Keras has no hook for them but this method.
    """
    add_weight, count = layer_class.add_weight, 0
    signature = inspect.signature(add_weight)

    def counted(*args: Any, **kwargs: Any) -> Any:
        nonlocal count
        shape = signature.bind(*args, **kwargs).arguments.get("shape")
        count += math.prod(map(int, () if shape is None else shape))
        if count > most:
            raise MemoryError
        return add_weight(*args, **kwargs)

    layer_class.add_weight = counted
    try:
        yield
    except Exception:
        if count > most:  # Keras may have wrapped the error in another.
            raise ValueError(f"it declares over {most:,} weights, more than it can hold") from None
        raise
    finally:
        layer_class.add_weight = add_weight


def _without_pruning(config: dict[str, Any], path: Path) -> Any:
    import tensorflow_model_optimization as tfmot
    import tf_keras

    sparsity = tfmot.sparsity.keras
    with sparsity.prune_scope():
        model = tf_keras.models.model_from_json(json.dumps(config))
    model.load_weights(str(path))
    return sparsity.strip_pruning(model)


def _description(path: Path) -> tuple[str, dict[str, Any]]:
    """The version of Keras that saved the file, and its checked layers."""
    import h5py

    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                sizes = (archive.getinfo(f"{n}.json").file_size for n in ("metadata", "config"))
                if max(sizes) > _MAX_DESCRIPTION_BYTES:
                    raise ValueError("its list of layers is past the limit of 64 MiB")
                version = json.loads(archive.read("metadata.json"))["keras_version"]
                text = archive.read("config.json")
        else:
            with h5py.File(path) as file:
                if "model_config" not in file.attrs:
                    raise BadInput(f"{path} holds only weights; save it with model.save().")
                version, text = file.attrs["keras_version"], file.attrs["model_config"]
        config = _checked(json.loads(text), "")
        if config["class_name"] not in CONTAINERS:
            raise unsupported(path.name, config["class_name"])
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        RecursionError,
        zipfile.BadZipFile,
    ) as error:
        raise _unreadable(path, error) from None
    return version.decode() if isinstance(version, bytes) else str(version), config


def _checked(item: Any, layer: str) -> Any:
    if isinstance(item, list):
        return [_checked(each, layer) for each in item]
    if not isinstance(item, dict):
        return item
    kind, config, module = item.get("class_name"), item.get("config"), item.get("module")
    if kind is not None and kind not in _PLAIN_DATA:
        if kind == "function":
            known, kind = module in _FUNCTION_MODULES, f"function {config}"
        else:
            layer = config.get("name", layer) if isinstance(config, dict) else layer
            kind = operation_kind(config["function"]) if kind == "TFOpLambda" else kind  # type: ignore[index]
            ours = module is None or module.removeprefix("tf_") in _LAYER_MODULES
            known = ours and kind.removeprefix("nearfab>") in (
                *RULES,
                *CONTAINERS,
                *_PRUNING,
                "InputLayer",
            )
        if not known:
            raise unsupported(layer, kind)
    if "Quantized" in str(item.get("dtype")):
        raise BadInput(f"Layer {layer!r} was quantized by Keras. Give nearfab the float model.")
    # A dtype beside a name is a layer's, and without it the layer computes in float32.
    dropped = (*_TRAINING_ONLY, "dtype") if "name" in item else _TRAINING_ONLY
    return {key: _checked(each, layer) for key, each in item.items() if not key.endswith(dropped)}


def _unreadable(path: Path, error: Exception) -> BadInput:
    reason = str(error).strip().partition("\n")[0][:200]
    return BadInput(f"{path} is damaged, or is no Keras model ({reason}). Save it again.")
