"""The pretrained start that false labels choose, against every other size and cut.

    python -m benchmarks.estimator.cuts DATASET... [--fine-tune 3]

Every cut is scored on the test split with only its classifier fitted. --fine-tune also trains the
choice in full, and that many of its best rivals that the board can run. With several datasets, the
last line compares the choices with the one size and cut that the board runs best on all of them.
"""

import argparse
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from statistics import mean

import numpy as np

from nearfab.core.board import load_board
from nearfab.core.dataset import Dataset, Split
from nearfab.core.onnx.execute import network_outputs
from nearfab.core.pretrained import DEFAULT_BACKBONE, Backbone, load_backbone
from nearfab.core.probe import fit_probe
from nearfab.core.recipe import Recipe
from nearfab.core.settings.data import DataSettings
from nearfab.core.sizes import SizeTrial
from nearfab.data import load_dataset
from nearfab.data.sizes import BACKBONE_SIDES, resized, sizes_for
from nearfab.estimate.budget import Budget
from nearfab.estimate.cuts import costed_cut, stem_strides
from nearfab.estimate.pretrained import Offer, choose_size, consider, start_budget, start_candidates


@dataclass(frozen=True)
class Choice:
    side: int
    stride: int
    layer: str

    def __str__(self) -> str:
        return f"side {self.side}, first stride {self.stride}, {self.layer}"


def probed(backbone: Backbone, data: Dataset, stride: int) -> Iterator[tuple[str, float]]:
    network = backbone.features(backbone.cuts, data.shape, stride)
    ends = np.cumsum([network.shapes[name][2] for name in network.layers[-1].inputs])[:-1]
    seen, unseen = (
        np.split(network_outputs(network, split.images), ends, axis=1)
        for split in (data.train, data.test)
    )
    for layer, known, asked in zip(backbone.cuts, seen, unseen, strict=True):
        probe = fit_probe(known, data.train.labels, len(data.classes))
        answers = (asked @ probe.kernel + probe.bias).argmax(axis=1)
        yield layer, 100 * float(np.mean(answers == data.test.labels))


def fine_tuned(recipe: Recipe, data: Dataset) -> float:
    from nearfab.nn.predict import predictor
    from nearfab.nn.train import train

    (logits,) = predictor(train(recipe, data, forecast=False).model)(data.test.images)
    return 100 * float(np.mean(logits.argmax(axis=1) == data.test.labels))


def study(
    source: str, backbone: Backbone, budget: Budget, rivals: int
) -> tuple[Choice, dict[Choice, float], Callable[[Choice], bool]]:
    """The choice, each cut's accuracy, and a test of whether the board runs a cut."""
    offer = Offer(lambda: backbone)

    def sizer(usual: Split, samples: Iterable[Split], _: int, classes: int) -> list[SizeTrial]:
        return choose_size(offer, usual, samples, classes, budget)

    data = load_dataset(source, sizer=sizer)
    classes = len(data.classes)
    start = consider(offer, data.train, classes, budget)
    if not (start and start.chosen and data.original):
        raise SystemExit(f"{source} gets no pretrained start.")
    sizes = sizes_for(data.original, len(data.train), BACKBONE_SIDES)
    largest = load_dataset(DataSettings(source=source, size=sizes[-1]))
    datasets, scores = {}, {}
    for side, size in zip(BACKBONE_SIDES, sizes, strict=False):
        splits = (largest.train, largest.validation, largest.test)
        smaller = (Split(resized(split.images, size), split.labels) for split in splits)
        datasets[side] = data if size == data.shape[:2] else Dataset(data.classes, *smaller)
        for stride in stem_strides(datasets[side].shape):
            for layer, accuracy in probed(backbone, datasets[side], stride):
                scores[Choice(side, stride, layer)] = accuracy

    def recipe(choice: Choice) -> Recipe:
        return backbone.recipe(choice.layer, choice.stride)

    def runs(choice: Choice) -> bool:
        shape = datasets[choice.side].shape
        return budget.allows(costed_cut(recipe(choice), shape, classes, budget))

    side = min(BACKBONE_SIDES, key=lambda side: abs(side**2 - math.prod(data.shape[:2])))
    chosen = Choice(side, start.chosen.stem_stride, start.chosen.layer)
    ranked = sorted(scores, key=lambda choice: -scores[choice])
    best = filter(runs, (choice for choice in ranked if choice != chosen))
    method = start_candidates(start)[0].recipe.train
    print(f"{source}: {len(scores)} cuts, {len(data.test)} test images; {method.fine_tune=}")
    for name, choice in ("chosen", chosen), *(("rival", next(best)) for _ in range(rivals or 1)):
        line = f"  {name:7}{choice}: {scores[choice]:.1f}% frozen"
        if rivals:
            tuned = recipe(choice).model_copy(update={"train": method})
            line += f", {fine_tuned(tuned, datasets[choice.side]):.1f}% fine-tuned"
        print(line, flush=True)
    return chosen, scores, runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--board", default="icebreaker")
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--fine-tune", type=int, default=0)
    arguments = parser.parse_args()
    backbone = load_backbone(arguments.backbone)
    budget = start_budget(Budget(load_board(arguments.board).chip, 8), None)
    found = [study(each, backbone, budget, arguments.fine_tune) for each in arguments.datasets]
    if len(found) > 1:
        common = [choice for choice in found[0][1] if all(choice in its for _, its, _ in found)]
        means = {choice: mean(its[choice] for _, its, _ in found) for choice in common}
        ranked = sorted(means, key=lambda choice: -means[choice])
        fixed = next(each for each in ranked if all(runs(each) for *_, runs in found))
        own = mean(its[chosen] for chosen, its, _ in found)
        print(f"Frozen, on average: chosen {own:.1f}%; best fixed ({fixed}) {means[fixed]:.1f}%")


if __name__ == "__main__":
    main()
