"""What to try when training fails its gate. Only what bears on the cause is named."""

from typing import Literal

from nearfab.core.network import format_shape
from nearfab.nn.augmentation import moves_in_use
from nearfab.nn.faults import Examination
from nearfab.runner.run import Run
from nearfab.runner.stage import Job

Cause = Literal["chance", "floor", "class", "minimum"]

_ACCEPT = "To accept the model as it is, set train.min_accuracy."


def advice_for(job: Job, cause: Cause, examination: Examination) -> str:
    run = job.run
    size, moves = _about_size(run), _about_moves(run)
    if cause == "class":
        more = "Add images of it, and check that they show what sets it apart."
        sentences = [size, moves, more, _ACCEPT]
    elif cause == "chance" and not examination.neighbours_know:
        labels = "Nearest neighbours do no better: check the labels, or add images."
        sentences = [size, moves, labels]
    elif cause == "minimum":
        sentences = [moves, _about_training(job), size]
    else:
        sentences = [moves, _about_training(job), _ACCEPT if cause == "floor" else ""]
    return " ".join(filter(None, sentences))


def _about_size(run: Run) -> str:
    original, shape = run.dataset.original, run.dataset.shape
    if not original or original[0] * original[1] < 1.5 * shape[0] * shape[1]:
        return ""
    larger = [min(2 * shape[axis], original[axis]) for axis in (0, 1)]
    return (
        f"The images were shrunk from {format_shape(original[:2])} to {format_shape(shape[:2])}, "
        f"which may hide what tells the classes apart: try --set 'data.size={larger}', or crop "
        "them to the part that matters."
    )


def _about_moves(run: Run) -> str:
    """Training has tried without the augmentation that it chose, but not without the user's."""
    moves = [f"train.{name}" for name in moves_in_use(run.settings.train.over(run.recipe.train))]
    return f"Check that {' and '.join(moves)} cannot change an image's class." if moves else ""


def _about_training(job: Job) -> str:
    run = job.run
    if job.detail["diagnosis"]["verdict"] != "underfits":
        return "The network learns its training images: add more, or raise train.weight_decay."
    limits = run.settings.estimate.model_dump(exclude_none=True)
    limited = [name for name in ("max_macs", "max_weights", "frames_per_second") if name in limits]
    if run.model_kind != "estimate":
        larger = "give the recipe more units or layers"
    elif limited:
        larger = "relax " + " and ".join(f"estimate.{name}" for name in limited)
    else:
        larger = "let it grow with train.tune_rounds"
    return f"The network underfits: raise train.epochs, or {larger}."
