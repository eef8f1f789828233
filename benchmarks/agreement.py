"""How often a run's quantized network answers as the user's own model does, on other data.

python -m benchmarks.agreement RUN MODEL DATA [--scaling NAME] [--count N]

DATA's test split is used, and need not be what the run saw. The model is confident of an image
where its largest probability is at least one half.
"""

from pathlib import Path

import numpy as np
import typer
from scipy.special import softmax

from nearfab.core import reference
from nearfab.core.onnx import read_onnx
from nearfab.core.settings.data import DataSettings
from nearfab.core.settings.train import TrainSettings
from nearfab.data import load_dataset
from nearfab.nn.imported import TrainedModel

_CONFIDENT = 0.5


def main(run: Path, path: Path, data: str, scaling: str = "", count: int = 1000) -> None:
    model, network = TrainedModel(path), read_onnx(run / "quantized.onnx")
    dataset = load_dataset(DataSettings(source=data), 0, network.input_shape)
    if dataset.preparation.ranges and model.input_range:
        settings = DataSettings(source=data, value_range=model.input_range)
        dataset = load_dataset(settings, 0, network.input_shape)
    chosen = np.random.default_rng(0).permutation(len(dataset.test))[:count]
    images, labels = dataset.test.images[chosen], dataset.test.labels[chosen]

    stated = TrainSettings.parse({"scaling": scaling} if scaling else {}, "scaling")
    logits = reference.logits(network, images)
    outputs = model.outputs(model.scaling(stated, dataset)(images), logits)
    assert outputs is not None
    chances = outputs if outputs.min() >= 0 else softmax(outputs, axis=1)
    answers = logits.argmax(axis=1)
    # An int8 model's outputs are coarse, so several may tie for the largest.
    same = outputs[np.arange(len(images)), answers] == outputs.max(axis=1)
    for name, kept in ("all", slice(None)), ("confident", chances.max(axis=1) >= _CONFIDENT):
        print(f"The same class, {name}: {same[kept].sum()} of {len(same[kept])}", end="")
        print(f" ({same[kept].mean():.1%})")
    if len(dataset.classes) == network.classes:
        theirs, ours = np.mean(outputs.argmax(axis=1) == labels), np.mean(answers == labels)
        print(f"Accuracy: {theirs:.2%} for {path.name}, {ours:.2%} for nearfab")


if __name__ == "__main__":
    typer.run(main)
