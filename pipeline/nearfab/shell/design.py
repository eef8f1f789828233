"""The sources of a whole board design: the compiled core, the link, and a PLL around them."""

import hashlib
import shutil
from dataclasses import dataclass
from pathlib import Path

from amaranth import Const, Instance, Module, Signal
from amaranth.back import rtlil

from nearfab.board import protocol
from nearfab.core.board import Board
from nearfab.core.errors import BadInput
from nearfab.core.ports import (
    CORE_MODULE,
    CORE_PORTS,
    CORE_VERILOG,
    LINK_MODULE,
    LINK_VERILOG,
    CorePorts,
)
from nearfab.core.settings.device import DeviceSettings
from nearfab.shell import baud
from nearfab.shell.link.link import Link, LinkSpec
from nearfab.toolchain import tools
from nearfab.toolchain.families import Family, family_of
from nearfab.toolchain.families.base import OpenFamily

SOURCES = (CORE_VERILOG, LINK_VERILOG, "top.v")


@dataclass(frozen=True)
class Design:
    folder: Path
    family: Family
    spec: LinkSpec
    timings: list[baud.Timing]
    planned: baud.Timing
    """What the sources say, until routing shows what the clock can be."""
    latency_cycles: int

    def save_info(self, timing: baud.Timing) -> protocol.DeviceInfo:
        info = protocol.DeviceInfo(
            design=self.spec.design.hex(),
            board=self.family.board.name,
            baud=timing.baud,
            clock_mhz=timing.pll.mhz,
            buffer_bytes=self.spec.buffer_bytes,
            latency_cycles=self.latency_cycles,
            **self.spec.ports.model_dump(include=set(protocol.DeviceInfo.__annotations__)),
        )
        info.save(self.folder / protocol.DEVICE_FILE)
        return info


def write_design(
    rtl: Path,
    board: Board,
    folder: Path,
    settings: DeviceSettings | None = None,
    latency_cycles: int = 0,
) -> Design:
    """Fills `folder` with Verilog, constraints and device.json: enough to simulate or to build."""
    family = family_of(board)
    timings = baud.timings(family, settings or DeviceSettings())
    planned = baud.fastest(timings, board.chip.clock_mhz) or timings[0]
    try:
        core, ports = (rtl / CORE_VERILOG).read_bytes(), (rtl / CORE_PORTS).read_bytes()
    except OSError as error:
        raise BadInput(f"{rtl} holds no compiled core: {error}") from None
    buffer_bytes = family.link.buffer_bytes
    digest = hashlib.sha256(b"%d %d " % (protocol.FORMAT, buffer_bytes) + ports + core).digest()
    spec = LinkSpec(
        CorePorts.model_validate_json(ports),
        digest[: protocol.DESIGN_BYTES],
        planned.step_bits,
        buffer_bytes,
        board.chip.sprams > 0,
    )
    folder.mkdir(parents=True, exist_ok=True)
    if not folder.samefile(rtl):
        shutil.copyfile(rtl / CORE_VERILOG, folder / CORE_VERILOG)
    (folder / family.constraints_file).write_text("\n".join(family.constraints()) + "\n")
    design = Design(folder, family, spec, timings, planned, latency_cycles)
    write_verilog(design, planned)
    design.save_info(planned)
    return design


def write_verilog(design: Design, timing: baud.Timing) -> None:
    link = Link(design.spec)
    modules = {
        LINK_VERILOG: rtlil.convert(link, name=LINK_MODULE, emit_src=False),
        "top.v": _top(design.family, link, timing),
    }
    script = []
    for name, text in modules.items():
        script += [f"read_rtlil <<rtlil\n{text}\nrtlil", "proc -norom", "flatten"]
        script += ["hierarchy -auto-top", "opt_clean", "memory_collect"]
        if isinstance(design.family, OpenFamily):
            script += ['setattr -set fsm_encoding "one-hot" w:*fsm_state']
        script += ["attrmap -modattr -remove top", f"write_verilog {name}", "design -reset"]
    tools.yosys(script, design.folder, "sources")
    for name in ("sources.ys", "sources.log"):
        (design.folder / name).unlink()


def _top(family: Family, link: Link, timing: baud.Timing) -> str:
    m = Module()
    pins = {port: Signal(name=port) for port in family.pins.by_port}
    members = link.signature.members
    nets = {name: Signal(member.shape, name=name) for name, member in members.items()}
    nets |= {port: pins[port] for port in ("rx", "tx")}
    m.submodules.clock = family.pll_cell(
        timing.pll, pins["oscillator"], nets["clk"], nets["locked"]
    )
    m.d.comb += nets["step"].eq(family.baud_step(m, Const(timing.step, timing.step_bits)))
    m.d.comb += [pin.eq(1) for port, pin in pins.items() if port.startswith("high")]
    lit = {"life_led": nets["life"], "activity_led": nets["activity"]}
    family.drive_leds(m, {port: (pins[port], lit[port]) for port in lit if port in pins})

    inputs = {name for name, member in members.items() if member.flow.name == "In"}
    m.submodules.link = Instance(
        LINK_MODULE, *(("i" if name in inputs else "o", name, net) for name, net in nets.items())
    )
    m.submodules.core = Instance(
        CORE_MODULE,
        *(
            ("o" if name in inputs else "i", name.removeprefix("core_"), net)
            for name, net in nets.items()
            if name.startswith("core_")
        ),
        i_clk=nets["clk"],
        i_s_axis_tlast=Const(0),
    )
    return rtlil.convert(m, name="top", ports=list(pins.values()), emit_src=False)
