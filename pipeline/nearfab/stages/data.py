"""The step before every stage: read the images once, and keep them with the run."""

from nearfab.core.network import format_shape
from nearfab.runner.folder import DATASET
from nearfab.runner.request import source_paths
from nearfab.runner.run import Run
from nearfab.runner.stage import Job, Stage
from nearfab.stages.model_data import load_for_model, states_scaling
from nearfab.stages.pretrained import folder_digest, sizer_of


def _load(run: Run) -> None:
    """As a check, so that unreadable data is refused before anything in the folder changes."""
    from nearfab.data import load_dataset

    if run.is_imported:
        run.dataset = load_for_model(run)
    elif not _must_keep_copy(run):
        run.dataset = load_dataset(run.settings.data, run.seed, sizer=sizer_of(run))


def _must_keep_copy(run: Run) -> bool:
    """Without its source, a run keeps the image size that was chosen for another board."""
    is_gone = not all(path.exists() for path in source_paths(run))
    if not (is_gone and run.folder.maker(DATASET) and run.dataset.sizes):
        return False
    return run.settings.data.size in (None, run.dataset.shape[:2])


def _for_sizing(run: Run) -> list[object]:
    """Where large images are shrunk, a backbone may choose their size by what the board can run."""
    if "dataset" in vars(run):
        is_chosen = bool(getattr(run.dataset, "sizes", None))
    else:
        stored = run.folder.maker(DATASET)
        is_chosen = stored is not None and "sizes" in stored.sections.get("data", {})
    settings = run.settings.estimate
    if run.model_kind != "estimate" or settings.pretrained == "off" or not is_chosen:
        return []
    return [settings.model_dump(exclude={"candidate"}), folder_digest(run), run.board.chip]


def _build(job: Job) -> None:
    dataset = job.run.dataset
    (job.out / DATASET).mkdir(parents=True)
    dataset.save(job.out / DATASET)
    job.sections["data"] = dataset.detail
    job.detail["digest"] = dataset.digest
    kind = f"{len(dataset.classes)} classes" if dataset.classes else "unlabelled samples"
    job.summary = (
        f"{kind} of {format_shape(dataset.shape)}; "
        f"{len(dataset.train):,} images to train, {len(dataset.validation):,} to validate, "
        f"{len(dataset.test):,} to test"
    )


STAGE = Stage(
    name="data",
    outputs=(DATASET,),
    depends=lambda run: [
        run.data_stamp,
        run.settings.data.model_dump(
            exclude={"source", "test", "validation"}, exclude_defaults=True
        ),
        run.seed,
        run.is_imported and run.digest("model"),
        *(["scaled"] if run.is_imported and states_scaling(run) else []),
        *_for_sizing(run),
    ],
    check=_load,
    build=_build,
    gate=lambda job: None,
    prepares=True,
)
