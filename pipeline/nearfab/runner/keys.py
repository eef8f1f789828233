"""What a stage's result follows from, as a hash. A result whose key differs is stale."""

from nearfab.core.settings import Settings
from nearfab.runner.hashing import digest
from nearfab.runner.run import Run
from nearfab.runner.stage import Stage

Changes = dict[str, float]
"""What a Replan asked for."""


class Keys:
    """No version enters a key, so an upgrade makes nothing stale."""

    def __init__(self, run: Run, stages: list[Stage], replans: dict[str, Changes]) -> None:
        self.run, self.replans = run, replans
        self.settings, self.board = run.settings, run.board
        self._gate_settings = [name for stage in stages for name in stage.gate_settings]
        planner = next(index for index, stage in enumerate(stages) if stage.plans)
        (self._planned_for,) = stages[planner - 1].outputs
        self._planned = {stage.name for stage in stages[planner:]}

    def of(self, stage: Stage) -> str:
        self.set_up(stage)
        settings = self.run.settings
        self.run.settings = self._for_building(settings)
        try:
            return digest([stage.name, stage.depends(self.run)])
        finally:
            self.run.settings = settings

    def of_gate(self, stage: Stage) -> str:
        names = (*stage.gate_settings, *stage.gate_also_reads)
        return digest([_value(self.settings, name) for name in names])

    def of_plan(self) -> str:
        firmware = self._for_building(self.settings).firmware
        return digest([self.run.digest(self._planned_for), self.board, firmware])

    @property
    def replanned(self) -> Changes:
        return self.replans.get(self.of_plan(), {})

    def set_up(self, stage: Stage) -> None:
        """From the planner on, a re-plan's changes stand in for the user's settings and board."""
        self.run.settings, self.run.board = self.settings, self.board
        changes = self.replanned if stage.name in self._planned else {}
        if share := changes.get("logic_share"):
            self.run.settings = _with(self.settings, "firmware.logic_share", share)
        if clock := changes.get("clock_mhz"):
            chip = self.board.chip.model_copy(update={"clock_mhz": clock})
            self.run.board = self.board.model_copy(update={"chip": chip})

    def _for_building(self, settings: Settings) -> Settings:
        for name in self._gate_settings:
            settings = _with(settings, name, _value(Settings(), name))
        return settings


def _value(settings: Settings, name: str) -> object:
    section, field = name.split(".")
    return getattr(getattr(settings, section), field)


def _with(settings: Settings, name: str, value: object) -> Settings:
    section, field = name.split(".")
    changed = getattr(settings, section).model_copy(update={field: value})
    return settings.model_copy(update={section: changed})
