"""How well validation accuracy foretells test accuracy, with and without grouping near-duplicates.

    python -m benchmarks.splits DATASET...

The classifier is the nearest neighbour, which gains the most from a near-duplicate.
"""

import argparse

import numpy as np
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier

from nearfab.core.dataset import Split
from nearfab.core.duplicates import thumbnails
from nearfab.data import load_dataset


def accuracy(train: Split, held: Split) -> float:
    model = KNeighborsClassifier(1).fit(thumbnails(train.images), train.labels)
    return model.score(thumbnails(held.images), held.labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+")
    for source in parser.parse_args().datasets:
        data = load_dataset(source)
        images = np.concatenate([data.train.images, data.validation.images])
        labels = np.concatenate([data.train.labels, data.validation.labels])
        x, held_x, y, held_y = train_test_split(
            images, labels, test_size=len(data.validation), stratify=labels, random_state=0
        )
        print(
            f"{source}: random split {accuracy(Split(x, y), Split(held_x, held_y)):.1%}, "
            f"nearfab's split {accuracy(data.train, data.validation):.1%}, "
            f"test {accuracy(data.train, data.test):.1%}"
        )


if __name__ == "__main__":
    main()
