"""The user's images of things that are none of the classes: `answer.unknown`."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from nearfab.core.errors import BadInput

if TYPE_CHECKING:
    from nearfab.core.dataset import Images
    from nearfab.runner.run import Run

_PARTS = 4
_LONGEST_RUN = 10
"""Files that follow each other are often frames of one scene, so they stay in one part."""


class Unknown(NamedTuple):
    learned: Images
    held_out: Images
    """A quarter, which only the report's figure comes from."""


def unknown_files(run: Run) -> list[str]:
    from nearfab.data.folders import require_readable, walk

    if not (path := run.settings.answer.unknown):
        return []
    folders = list(walk(str(path)).tree())
    require_readable([file for folder in folders for file in folder.unreadable])
    files = [file for folder in folders for file in folder.images]
    if not files:
        raise BadInput(f"answer.unknown is {path}, which holds no images.")
    return files


def unknown_images(run: Run) -> Unknown | None:
    import numpy as np

    from nearfab.core.preparation import with_channels
    from nearfab.data.image_files import read_files

    if not (files := unknown_files(run)):
        return None
    dataset = run.dataset
    read = read_files(files, dataset.preparation, dataset.original or dataset.shape)
    if read.faults:
        raise BadInput("\n".join(["answer.unknown has damaged files:", *read.faults[:10]]))
    images = np.stack([with_channels(image, dataset.shape[2]) for image in read.images])
    run_length = min(max(len(images) // (2 * _PARTS), 1), _LONGEST_RUN)
    held_out = np.arange(len(images)) // run_length % _PARTS == _PARTS - 1
    return Unknown(images[~held_out], images[held_out])
