"""The data of a run that starts from a trained model, which says what its samples must be like."""

from __future__ import annotations

import logging
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from nearfab.core.errors import BadInput
from nearfab.stages.trained_model import trained_model

if TYPE_CHECKING:
    from nearfab.core.network import Network
    from nearfab.data import LoadedDataset
    from nearfab.runner.run import Run

log = logging.getLogger(__name__)

_DIGIT_PIXELS, _DIGITS = 28 * 28, 10
_RANDOM_SAMPLES = 200
_RANDOM_VALUES = 1 << 22
_NO_DATA = (
    "No data was given, so the model is checked on random inputs. That shows that the hardware is "
    "exact, and says nothing of accuracy."
)


def load_for_model(run: Run) -> LoadedDataset:
    from nearfab.data import load_dataset

    settings, network = run.settings.data, _signature(run)
    if network is None:
        return load_dataset(settings, run.seed)
    if "source" not in settings.model_fields_set and not _suits_digits(run, network):
        return _random_dataset(run, network)
    is_flat = sum(size > 1 for size in network.input_shape) < 2
    # A lone output may be a yes-or-no score.
    shape, outputs = None if is_flat else network.input_shape, max(network.classes, 2)
    dataset = load_dataset(settings, run.seed, shape, outputs)
    measured = dataset.preparation.ranges and not dataset.preparation.is_picture
    if measured and not settings.value_range and (limits := _input_range(run)):
        # On the model's own grid, a value is rounded once, and as the model would round it.
        settings = settings.model_copy(update={"value_range": limits})
        return load_dataset(settings, run.seed, shape, outputs)
    return dataset


def _signature(run: Run) -> Network | None:
    """The model, as far as it can be read without seeing the data."""
    try:
        model = trained_model(run)
        return model.network(model.scaling(run.settings.train))
    except BadInput:  # If more than the shape is amiss, the next reading will say so.
        return None


def states_scaling(run: Run) -> bool:
    train = run.settings.train
    return bool(train.scaling) or (train.scaling_mean, train.scaling_std) != (0, 1)


def _input_range(run: Run) -> tuple[float, float] | None:
    """A stated scaling starts from pixels, so the model's range is then not the data's."""
    return None if states_scaling(run) else trained_model(run).input_range


def _is_quantized(run: Run) -> bool:
    model = trained_model(run)
    return model.is_qonnx or (model.is_int8 and model.input_range is not None)


def _suits_digits(run: Run, network: Network) -> bool:
    """Whether the embedded digits, which are the default data, can be meant."""
    has_their_size = math.prod(network.input_shape) == _DIGIT_PIXELS
    return network.classes == _DIGITS and (has_their_size or not _is_quantized(run))


def _random_dataset(run: Run, network: Network) -> LoadedDataset:
    import numpy as np

    from nearfab.core.onnx.ranges import split_ranges
    from nearfab.data import load_dataset
    from nearfab.quantize.synthetic import synthetic_images

    if not _is_quantized(run):
        raise BadInput(
            f"{trained_model(run).path.name} computes in floats, and quantizing it takes some of "
            "its inputs. Give a few dozen with --data; they need no labels."
        )
    shape, limits, model = network.input_shape, _input_range(run), trained_model(run)
    count = min(max(_RANDOM_VALUES // math.prod(shape), 8), _RANDOM_SAMPLES)
    if model.is_qonnx:
        random = np.random.default_rng(run.seed)
        # Each sample has its own level and contrast, so that not all of them saturate the layers.
        level, contrast = (random.uniform(*e, (count, 1, 1, 1)) for e in ((96, 160), (4, 64)))
        noise = random.normal(level, contrast, (count, *shape))
        samples = noise.round().clip(0, 255).astype(np.uint8)
    else:
        marked = model.network(model.scaling(run.settings.train), shape, "ranges")
        samples = synthetic_images(*split_ranges(marked), count, run.seed)
    limits = None if limits == (0, 255) else limits
    values = limits[0] + samples * ((limits[1] - limits[0]) / 255) if limits else samples
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "random.npy"), values)
        settings = run.settings.data.model_copy(update={"source": str(path), "value_range": limits})
        dataset = load_dataset(settings, run.seed, shape, network.classes)
    log.warning("%s", _NO_DATA)
    return replace(dataset, warnings=[_NO_DATA])
