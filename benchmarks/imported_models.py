"""How closely nearfab follows a quantized model whose integers it keeps.

python -m benchmarks.imported_models MODEL [--data DATA] [--scaling NAME] [--count N]

The test samples come first, then the others. Without data, the inputs are noise within the range of
the model's input.
"""

from pathlib import Path

import numpy as np
import typer

from nearfab.core import reference
from nearfab.core.settings.data import DataSettings
from nearfab.core.settings.train import TrainSettings
from nearfab.data import load_dataset
from nearfab.nn.imported import TrainedModel, difference
from nearfab.nn.scaling import Scaling

_ONE_LEVEL = 1e-3
"""A logit that is further off than this share shows that some activation took another level."""


def main(path: Path, data: str = "", scaling: str = "", count: int = 1000) -> None:
    model = TrainedModel(path)
    settings = TrainSettings.parse({"scaling": scaling} if scaling else {}, "scaling")
    limits = None if scaling else model.input_range
    scaled = Scaling.of(settings, None, limits)
    network = model.network(scaled, None, "round")
    if data:
        dataset = load_dataset(DataSettings(source=data, value_range=limits))
        splits = dataset.test, dataset.validation, dataset.train
        images = np.concatenate([split.images[:count] for split in splits])[:count]
        if images.shape[1:] != network.input_shape:
            images = images.swapaxes(1, 2)
    else:
        noise = np.random.default_rng(0).normal(128, 12, (count, *network.input_shape))
        images = noise.round().astype(np.uint8)
    logits = reference.logits(network, images)
    outputs = model.outputs(scaled(images), logits)
    assert outputs is not None
    same = logits.argmax(axis=1) == outputs.argmax(axis=1)
    print(f"The same class on {same.sum():,} of {len(images):,} inputs.")
    if model.is_qonnx:
        errors = difference(logits, outputs)
        print(f"Logits off by over {_ONE_LEVEL:g} on {(errors > _ONE_LEVEL).sum()}.")
        margins = np.diff(np.sort(outputs[~same])[:, -2:]).ravel()
        tied = logits[np.arange(len(logits)), outputs.argmax(axis=1)] == logits.max(axis=1)
        print(
            f"Inputs that differ: {np.flatnonzero(~same).tolist()}; exact ties: {tied[~same].sum()}"
        )
        print(f"qonnx's lead of its first class where they differ: {margins.tolist()}")
    else:
        dequantized = reference.logits(model.network(scaled), images)
        for name, found in ("nearfab", logits), ("dequantized weights", dequantized):
            print(f"RMS from the original, {name}: {np.sqrt(np.mean((found - outputs) ** 2)):.4f}")


if __name__ == "__main__":
    typer.run(main)
