"""What "not sure" turns away, for a network that is trained without a quarter of the classes.

python -m benchmarks.not_sure DATA FOLDER [--unknown] [--model RECIPE] [--epochs N]
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import nearfab
from nearfab import api
from nearfab.core.certainty import log_softmax
from nearfab.core.dataset import Images
from nearfab.core.settings.data import DataSettings
from nearfab.data import load_dataset

_IMAGES = {"train": 5000, "validation": 1500, "test": 4000}
_STRANGERS = 1000
_UNKNOWN_IMAGES = 200


def probes(shape: tuple[int, ...], random: np.random.Generator) -> dict[str, Images]:
    levels = np.arange(256).reshape(-1, 1, 1, 1)
    size, strengths = (256, *shape), random.permutation(np.geomspace(1, 128, 256))
    frames = {
        "blank": np.broadcast_to(levels, size),
        "uniform noise": random.integers(0, 256, size),
        "normal noise": random.normal(levels, strengths.reshape(levels.shape), size),
        "salt and pepper": 255 * (random.random(size) < (levels + 1) / 258),
    }
    return {name: each.round().clip(0, 255).astype(np.uint8) for name, each in frames.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--unknown", action="store_true", help="give some left-out classes as such")
    parser.add_argument("--model")
    parser.add_argument("--epochs", type=int)
    arguments = parser.parse_args()
    dataset, random = load_dataset(DataSettings(source=arguments.data), 0), np.random.default_rng(0)
    count = len(dataset.classes)
    left_out = random.permutation(count)[: -(-count // 4)]
    shown = left_out[: len(left_out) // 2 + 1]
    arrays: dict[str, np.ndarray] = {}
    others = {}
    for name, most in _IMAGES.items():
        split = getattr(dataset, name)
        order = random.permutation(len(split))
        images, labels = split.images[order], split.labels[order]
        kept = ~np.isin(labels, left_out)
        arrays |= {f"x_{name}": images[kept][:most], f"y_{name}": labels[kept][:most]}
        others[name] = images[~kept], np.isin(labels[~kept], shown)

    settings = {"train.epochs": arguments.epochs, "answer.unknown": None}
    if arguments.unknown:
        (unknown := arguments.folder / "unknown").mkdir(parents=True, exist_ok=True)
        for number, image in enumerate(others["train"][0][others["train"][1]][:_UNKNOWN_IMAGES]):
            Image.fromarray(image.squeeze()).save(unknown / f"{number:04}.png")
        settings["answer.unknown"] = unknown
    out = arguments.folder / "run"
    result = api.quantize(arrays, out=out, model=arguments.model, settings=settings, quiet=True)
    print(f"Left out {left_out}, of which {shown} may be given; accuracy {result.accuracy:.2%}")
    print(result.report["certainty"])

    # For comparison: a threshold on the plain softmax, set to keep as many right test answers.
    tested = nearfab.predict(arrays["x_test"], out=out)
    right = [p for p, label in zip(tested, arrays["y_test"], strict=True) if p.label == str(label)]
    lost = np.mean([not each.sure for each in right])
    least = np.quantile(log_softmax(np.array([p.logits for p in right])).max(axis=1), lost)
    print(f"{1 - lost:.1%} of {len(right):,} right answers stay sure")
    images, is_shown = (each[:_STRANGERS] for each in others["test"])
    groups = {
        "left out, may be given": images[is_shown],
        "left out, never given": images[~is_shown],
    }
    for name, frames in (groups | probes(dataset.shape, random)).items():
        found = nearfab.predict(frames, out=out)
        plain = log_softmax(np.array([each.logits for each in found])).max(axis=1) < least
        away = np.mean([not each.sure for each in found])
        print(
            f"{name}: {away:.1%} of {len(found)} turned away; by softmax alone {plain.mean():.1%}"
        )


if __name__ == "__main__":
    main()
