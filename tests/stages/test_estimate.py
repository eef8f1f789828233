import json

import pytest

from nearfab.core.errors import GateFailed
from nearfab.core.recipe import Conv, Dense, Recipe
from nearfab.estimate import pilots
from nearfab.estimate.survey import Survey
from nearfab.stages.estimate import OUTPUT, STAGE
from tests.synthetic import make_dataset


@pytest.mark.parametrize("strategy", ["scaled", "paper"])
def test_it_writes_a_recipe_and_explains_it(make_job, strategy):
    job = make_job({"estimate": {"strategy": strategy}})
    STAGE.build(job)
    STAGE.gate(job)
    detail = json.loads(json.dumps(job.detail, allow_nan=False))
    (chosen,) = (candidate for candidate in detail["candidates"] if candidate["chosen"])
    assert job.sections["network"] == {"weights": chosen["weights"], "macs": chosen["macs"]}
    assert job.figures["accuracy"] > 0.9
    assert len(detail["reasons"]) > len(detail["levels"])
    assert bool(detail["levels"][0]["votes"]) == (strategy == "paper")


@pytest.mark.parametrize(("settings", "units"), [({}, 2048), ({"max_weights": 100}, 4)])
def test_the_gate_fails_a_network_that_is_too_large(make_job, settings, units):
    job = make_job({"estimate": settings})
    Recipe(layers=(Conv(units=units), Conv(units=units), Dense())).save(job.out / OUTPUT)
    with pytest.raises(GateFailed, match="too much for icebreaker"):
        STAGE.gate(job)


def test_pilots_shrink_a_design_that_untrained_features_overrate(make_job, monkeypatch):
    monkeypatch.setattr(pilots, "_LEAST_MACS", 100_000)
    monkeypatch.setattr(Survey, "difficulty", 0.5)
    job = make_job(dataset=make_dataset(validation=500))
    STAGE.build(job)
    assert (job.detail["candidates"][0]["macs"], 1) in job.detail["pilots"]
    assert "short trainings" in job.detail["candidates"][0]["reason"]
