"""The command line's stages as functions. Each runs what is missing or stale before it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Unpack

from nearfab import deployment
from nearfab.core.errors import BadInput
from nearfab.inference import Prediction, Target, predictions
from nearfab.report.result import PAGE, REPORT, Result
from nearfab.runner import upgrade
from nearfab.runner.folder import RunFolder
from nearfab.runner.request import DEFAULT_OUT, Data, Options, PathLike
from nearfab.runner.result import existing, write_report
from nearfab.runner.runner import run_until
from nearfab.stages.pipeline import PIPELINE, StageName
from nearfab.terminal import watching

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from nearfab.inference import Samples

    Arrays = tuple[ArrayLike, ArrayLike] | Mapping[str, Any]
    """(images, labels), Keras's ((x_train, y_train), (x_test, y_test)), or an .npz's entries."""


class StageFunction(Protocol):
    def __call__(
        self,
        data: PathLike | Arrays | None = None,
        *,
        out: PathLike = DEFAULT_OUT,
        quiet: bool = False,
        **options: Unpack[Options],
    ) -> Result: ...


def _until(last: StageName | None) -> StageFunction:
    def stage(
        data: PathLike | Arrays | None = None,
        *,
        out: PathLike = DEFAULT_OUT,
        quiet: bool = False,
        **options: Unpack[Options],
    ) -> Result:
        from nearfab.nn import keras_backend

        with watching(quiet=quiet), keras_backend():
            return run_until(PIPELINE, last, Path(out), _named(data), options)

    stage.__name__ = stage.__qualname__ = (last or "run").replace("-", "_")
    stage.__doc__ = (
        f"Run every missing or stale stage up to {last or 'the last'}, in the folder `out`.\n\n"
        "Raises GateFailed when a result is not good enough, and BadInput for unusable input."
    )
    return stage


run = _until(None)
estimate = _until("estimate")
train = _until("train")
freeze = _until("freeze")
quantize = _until("quantize")
compile = _until("compile")
bitstream = _until("bitstream")
device_test = _until("device-test")


def _named(data: Any) -> Data:
    if not isinstance(data, tuple | list):
        return data
    if len(data) != 2:
        raise BadInput("Give the data as (images, labels), or as two such pairs: train and test.")
    if all(isinstance(pair, tuple) and len(pair) == 2 for pair in data):
        return dict(zip(("x_train", "y_train", "x_test", "y_test"), data[0] + data[1], strict=True))
    return {"x_train": data[0], "y_train": data[1]}


def predict(
    images: Samples,
    *,
    out: PathLike = DEFAULT_OUT,
    on: Target | None = None,
    port: str | None = None,
) -> list[Prediction]:
    """Classify files, Pillow images or arrays with one of a run's artifacts."""
    with watching(quiet=True):
        return list(predictions(existing(Path(out)), images, on, port))


def capture(
    port: str,
    label: str,
    to: PathLike,
    *,
    count: int = 50,
    interval: float = 0.2,
    out: PathLike = DEFAULT_OUT,
    quiet: bool = False,
) -> list[Path]:
    """Add frames from the camera of the board that runs `out`'s bitstream to `to`/`label`."""
    with watching(quiet=quiet):
        return deployment.capture(Path(out), port, label, Path(to), count, interval)


def report(out: PathLike = DEFAULT_OUT) -> Result:
    """A run's figures. It runs no stage, and writes the report only if that is missing or old."""
    folder = existing(Path(out))
    if not all((folder.root / name).exists() for name in (REPORT, PAGE)):
        _rewrite_report(folder)
    elif upgrade.is_foreign(folder):
        with suppress(BadInput, OSError):  # The report as it is will do for a read-only folder.
            _rewrite_report(folder)
    return Result.load(folder.root)


def _rewrite_report(folder: RunFolder) -> None:
    with folder.locked():
        if upgrade.is_foreign(folder):
            upgrade.take_over(folder, PIPELINE)
        write_report(folder, PIPELINE)
