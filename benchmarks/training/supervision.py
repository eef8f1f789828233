"""Test error with and without companions, on a whole dataset or on a few of its images.

python -m benchmarks.training.supervision DATASET [--model dsn-mnist] [--images 500] [--seeds 3]
"""

import argparse
import time
from dataclasses import replace

import numpy as np
from sklearn.model_selection import train_test_split

from nearfab.core.dataset import Dataset, Split
from nearfab.core.recipe import load_recipe
from nearfab.core.settings.train import Method
from nearfab.data import load_dataset
from nearfab.nn.predict import predictor
from nearfab.nn.train import train


def subset(split: Split, count: int, seed: int) -> Split:
    images, _, labels, _ = train_test_split(
        split.images, split.labels, train_size=count, stratify=split.labels, random_state=seed
    )
    return Split(images, labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--model", default="dsn-mnist")
    parser.add_argument("--images", type=int, help="train on this many, and validate on a fifth")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--epochs", type=int)
    arguments = parser.parse_args()
    recipe, whole = load_recipe(arguments.model), load_dataset(arguments.dataset)
    for supervised in (True, False):
        errors = []
        for seed in range(arguments.seeds):
            data: Dataset = whole
            if count := arguments.images:
                held = subset(whole.validation, count // 5, seed)
                data = replace(whole, train=subset(whole.train, count, seed), validation=held)
            started = time.process_time()
            method = Method(deep_supervision=supervised, epochs=arguments.epochs)
            trained = train(recipe, data, method, seed)
            seconds = time.process_time() - started
            (logits,) = predictor(trained.model)(data.test.images)
            errors.append(np.mean(logits.argmax(axis=1) != data.test.labels))
            kept = trained.history[trained.kept_epoch - 1]
            print(
                f"companions {supervised}, seed {seed}: test error {errors[-1]:.2%}, validation "
                f"error {1 - kept.validation_accuracy:.2%}, {len(trained.history)} epochs, "
                f"{seconds:.0f} CPU s",
                flush=True,
            )
        print(f"companions {supervised}: mean test error {np.mean(errors):.2%}", flush=True)


if __name__ == "__main__":
    main()
