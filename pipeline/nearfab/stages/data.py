"""The step before every stage: read the images once, and keep them with the run."""

from nearfab.core.network import format_shape
from nearfab.runner.folder import DATASET
from nearfab.runner.run import Run
from nearfab.runner.stage import Job, Stage
from nearfab.stages.model_data import load_for_model, states_scaling


def _load(run: Run) -> None:
    """As a check, so that unreadable data is refused before anything in the folder changes."""
    from nearfab.data import load_dataset

    run.dataset = (
        load_for_model(run) if run.is_imported else load_dataset(run.settings.data, run.seed)
    )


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
    ],
    check=_load,
    build=_build,
    gate=lambda job: None,
    prepares=True,
)
