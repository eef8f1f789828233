"""Whether a model can reach the board at all. It is asked before any stage runs."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from nearfab.core.errors import BadInput
from nearfab.runner.run import Run
from nearfab.stages.imported import read_model

if TYPE_CHECKING:
    from nearfab.core.network import Network
    from nearfab.core.recipe import Recipe


def check_hardware(run: Run) -> None:
    if run.model_kind == "recipe":
        try:
            check_network(run, run.recipe.network(run.dataset.shape, len(run.dataset.classes)))
        except BadInput as error:
            raise type(error)(f"{error} {nearest_recipe(run)}") from None
    elif run.is_imported:
        check_network(run, read_model(run, run.dataset.shape))


def check_network(run: Run, network: Network) -> None:
    """Raises BadInput if not even the network's narrowest form can be built for the board."""
    from nearfab.accelerator.planner import find_plan
    from nearfab.accelerator.sketch import sketch
    from nearfab.core.integer import lower

    if not network.input_format:
        network = sketch(network, *run.settings.quantize.narrowest_bits)
    if run.board.hls_only:
        lower(network)
    else:
        # A rate is a goal that quantize works towards, by pruning if it has to.
        limits = run.settings.firmware.model_copy(update={"frames_per_second": None, "plan": None})
        find_plan(network, run.board.chip, limits)


def fits(run: Run, recipe: Recipe) -> bool:
    """Whether the recipe's narrowest form can be built for the run's board."""
    try:
        check_network(run, recipe.network(run.dataset.shape, len(run.dataset.classes)))
    except BadInput:
        return False
    return True


def nearest_recipe(run: Run) -> str:
    """A sentence for when the run's recipe cannot be built."""
    from nearfab.nn.variants import nearest_that_fits

    change = nearest_that_fits(run.recipe, run.dataset.shape, partial(fits, run))
    return f"The recipe fits {change}." if change else "Leave --model out to have one estimated."
