"""A network's program for one engine, with its costs."""

from __future__ import annotations

import re
import shutil
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import numpy as np
import tomli_w
from pydantic import PositiveInt

from nearfab.accelerator.plan import Plan
from nearfab.accelerator.shared.compiler import passes
from nearfab.accelerator.shared.lowering import operations
from nearfab.accelerator.shared.operations import widths_for
from nearfab.accelerator.shared.passes import Pass
from nearfab.accelerator.shared.program import encode
from nearfab.accelerator.shared.rtl.core import SharedCore
from nearfab.accelerator.shared.schedule import find_schedule
from nearfab.accelerator.shared.self_test import self_test
from nearfab.accelerator.shared.spec import EngineSpec
from nearfab.core import reference
from nearfab.core.errors import DoesNotFit
from nearfab.core.integer import lower
from nearfab.core.ports import (
    CORE_PORTS,
    RESIDENT_PROGRAM,
    SELF_TEST,
    STREAMED_PROGRAM,
    VECTORS,
    CorePorts,
    ProgramPorts,
)
from nearfab.core.settings.section import Section, Stored

_CLEARED_RAM = re.compile(
    r"  initial begin\n(?: +(?P<name>\S+ ?)\[(?P<last>\d+)\] = \d+'h0+;\n){512,}  end\n"
)


class ArraySize(Section):
    lanes: PositiveInt
    """Input values a cycle."""
    units: PositiveInt
    """Outputs that sum them side by side."""


class SharedPlanFile(Stored):
    array: ArraySize


@dataclass(frozen=True, eq=False)
class SharedPlan(Plan):
    style = "shared"

    spec: EngineSpec
    passes: list[Pass]
    streamed: list[bool]
    """For each pass: whether it is read from the external memory in every frame."""
    memories: ProgramPorts | None
    """None where the program is built into the bitstream."""
    latency: int

    @property
    def latency_cycles(self) -> int:
        return self.latency

    @property
    def ports(self) -> CorePorts:
        fixed = {"logit_bytes": self.spec.widths.logit_bits // 8, "program": self.memories}
        return super().ports.model_copy(update=fixed)

    def core(self) -> SharedCore:
        if self.memories:
            return SharedCore(self.spec, self.ports)
        program, size = encode(self.spec, self.passes, self.streamed)[0], self.spec.word_bits // 8
        words = [
            int.from_bytes(program[at : at + size], "little") for at in range(0, len(program), size)
        ]
        return SharedCore(self.spec, self.ports, words)

    def verilog(self) -> str:
        """Amaranth clears a RAM a word to a line, which takes Yosys a minute to read. The engine
        needs no clearing, except that a simulator's unknown times a zero weight is unknown."""

        def as_loop(found: re.Match[str]) -> str:
            loop = f"for (at = 0; at <= {found['last']}; at = at + 1) {found['name']}[at] = 0;"
            block = f"initial begin : clear{found.start()} integer at; {loop} end"
            return f"`ifndef SYNTHESIS\n  {block}\n`endif\n"

        return _CLEARED_RAM.sub(as_loop, super().verilog())

    def write(self, folder: Path) -> None:
        super().write(folder)
        self.write_program(folder)
        shutil.rmtree(folder / SELF_TEST, ignore_errors=True)
        if self.memories:
            with suppress(DoesNotFit):
                self._write_self_test(folder / SELF_TEST)

    def _write_self_test(self, folder: Path) -> None:
        """Nothing is written for an unusual engine that cannot run it."""
        spec, samples = self.spec, self.model.network.input_format
        assert samples
        network, images = self_test(spec, samples)
        model = lower(network)
        image, work = operations(model)
        needed = astuple(widths_for(image, work))
        if any(need > have for need, have in zip(needed, astuple(spec.widths), strict=True)):
            return
        found = passes(spec, find_schedule(spec, image, work, spec.map_words))
        # Most of it is streamed, since the resident RAM may be small.
        streamed = [at % 8 > 0 or not spec.has_resident for at in range(len(found))][::-1]
        test = replace(self, model=model, passes=found, streamed=streamed)
        folder.mkdir()
        test.write_program(folder)
        (folder / CORE_PORTS).write_text(test.ports.model_dump_json(exclude_none=True))
        logits = reference.logits(network, np.ldexp(images, samples.exponent))
        np.savez_compressed(
            folder / VECTORS, images=images % (1 << 8 * self.ports.sample_bytes), logits=logits
        )

    def write_program(self, folder: Path) -> None:
        if self.memories:
            resident, streamed = encode(self.spec, self.passes, self.streamed)
            (folder / RESIDENT_PROGRAM).write_bytes(resident)
            (folder / STREAMED_PROGRAM).write_bytes(streamed)

    def save(self, path: Path) -> None:
        stored = SharedPlanFile(array=ArraySize(lanes=self.spec.lanes, units=self.spec.units))
        path.write_text(tomli_w.dumps(stored.model_dump()), encoding="utf-8")
