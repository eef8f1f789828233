"""The training images and the board to architecture.toml."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from nearfab.core.errors import GateFailed
from nearfab.runner.stage import Job, Stage
from nearfab.stages.pretrained import folder_digest, offer_of

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from nearfab.core.recipe import Recipe
    from nearfab.estimate.pilots import Pilot
    from nearfab.runner.run import Run

log = logging.getLogger(__name__)

OUTPUT = "architecture.toml"


def build(job: Job) -> None:
    from nearfab.estimate import estimate
    from nearfab.estimate.budget import goals_of
    from nearfab.estimate.explain import describe, explain
    from nearfab.estimate.pilots import LEAST_VALIDATION

    run = job.run
    # The goals are no part of `depends`: changing one later must not throw the training away.
    goals = goals_of(run.settings, run.board.chip)
    pilot = _pilot(run) if len(run.dataset.validation) >= LEAST_VALIDATION else None
    failures: list[str] = []
    chip, offer = run.board.chip, offer_of(run, failures)
    result = estimate(run.dataset, chip, run.settings.estimate, run.seed, goals, pilot, offer)
    for failure in failures:
        log.warning("%s", failure)
        job.figures["warnings"] = [failure]
    description = "Estimated by False Nearest Neighbors. Edit it, or pass it to --model."
    stated: dict[str, object] = {"description": description}
    if result.start and result.start.chosen:
        job.figures["pretrained"] = result.start.backbone.credit
        if getattr(run.dataset, "sizes", None):  # An edited recipe must get the same images.
            stated |= {"image_size": run.dataset.shape[:2], "image_fit": run.settings.data.fit}
    result.recipe.model_copy(update=stated).save(job.out / OUTPUT)
    accuracy, images = result.floor(run.dataset.test)
    job.figures |= {"accuracy": accuracy, "images": images}
    job.detail |= explain(result)
    log.info("Estimated: %s.", describe(result.recipe))


def _pilot(run: Run) -> Pilot:
    def pilot(recipe: Recipe) -> NDArray[np.bool_]:
        from nearfab.nn.train import train_briefly  # Most estimates never load Keras.

        return train_briefly(recipe, run.dataset, run.seed)

    return pilot


def gate(job: Job) -> None:
    from nearfab.core.recipe import Recipe, load_recipe
    from nearfab.estimate.budget import budget_of, costed
    from nearfab.estimate.cuts import costed_cut
    from nearfab.estimate.pretrained import start_budget

    run = job.run
    budget = budget_of(run.settings.estimate, run.board.chip)
    recipe = load_recipe(job.out / OUTPUT)
    shape, classes = run.dataset.shape, len(run.dataset.classes)
    if recipe.pretrained:
        layers = Recipe(layers=recipe.layers, pretrained=recipe.pretrained)  # Already planned.
        found = costed_cut(layers, shape, classes, start_budget(budget, None))
    else:
        found = costed(recipe, shape, classes, budget)
    weights, macs = found.network.weight_count, found.network.macs
    job.sections["network"] = {"weights": weights, "macs": macs}
    if not (found.plan and budget.allows(found)):
        raise GateFailed(
            f"A network of {weights:,} weights and {macs:,} MACs is too much for {run.board.name} "
            "or the budget. Pick a smaller estimate.candidate, or a larger board."
        )
    job.figures["frames_per_second"] = round(found.plan.frames_per_second)
    job.summary = f"nearest-neighbour floor; {weights:,} weights, {macs:,} MACs"


STAGE = Stage(
    name="estimate",
    outputs=(OUTPUT,),
    depends=lambda run: [
        run.settings.estimate,
        run.seed,
        run.digest("dataset"),
        run.board.chip,
        folder_digest(run),
    ],
    build=build,
    gate=gate,
)
