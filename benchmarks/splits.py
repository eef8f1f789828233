"""How well validation accuracy foretells test accuracy, and how well splits last as data changes.

    python -m benchmarks.splits DATASET...

The classifier is the nearest neighbour, which gains the most from a near-duplicate.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier

from nearfab.core.dataset import Split
from nearfab.core.duplicates import thumbnails
from nearfab.data import load_dataset
from nearfab.data.parts import ROLES


def accuracy(train: Split, held: Split) -> float:
    model = KNeighborsClassifier(1).fit(thumbnails(train.images), train.labels)
    return model.score(thumbnails(held.images), held.labels)


def sides(split: Split, file: Path) -> dict[bytes, str]:
    np.savez(file, x=split.images, y=split.labels)
    data = load_dataset(file)
    return {image.tobytes(): role for role in ROLES for image in getattr(data, role).images}


def moved_share(split: Split, folder: Path) -> float:
    """Of the images that stay when a tenth goes, with test and validation both held out."""
    kept = np.random.default_rng(0).permutation(len(split))[len(split) // 10 :]
    before = sides(split, folder / "before.npz")
    after = sides(Split(split.images[kept], split.labels[kept]), folder / "after.npz")
    return float(np.mean([before.get(image) != side for image, side in after.items()]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+")
    for source in parser.parse_args().datasets:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["NEARFAB_CACHE"] = scratch
            data = load_dataset(source)
            images = np.concatenate([data.train.images, data.validation.images])
            labels = np.concatenate([data.train.labels, data.validation.labels])
            moved = moved_share(Split(images, labels), Path(scratch))
        x, held_x, y, held_y = train_test_split(
            images, labels, test_size=len(data.validation), stratify=labels, random_state=0
        )
        print(
            f"{source}: random split {accuracy(Split(x, y), Split(held_x, held_y)):.1%}, "
            f"nearfab's split {accuracy(data.train, data.validation):.1%}, "
            f"test {accuracy(data.train, data.test):.1%}; {data.left_out_of_test} left out of "
            f"test; {moved:.2%} move when a tenth goes"
        )


if __name__ == "__main__":
    main()
