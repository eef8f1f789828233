"""The sources of a whole board design: the compiled core, the link, and a PLL around them.

A core whose program is not in the bitstream also gets a weight store, and weights.bin. The link
holds the camera and the SPI port, if they are asked for.
"""

import hashlib
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from amaranth import Cat, Const, Instance, IOPort, Module, Shape, Signal, Value
from amaranth.back import rtlil
from amaranth.hdl import IOBufferInstance
from amaranth.lib import wiring

from nearfab.board import protocol
from nearfab.core.board import Board, PinGroup
from nearfab.core.camera import Fit
from nearfab.core.errors import BadInput, DoesNotFit
from nearfab.core.peripherals import connected, is_input, pin_groups, wiring_table, write_wiring
from nearfab.core.ports import (
    CORE_MODULE,
    CORE_PORTS,
    CORE_VERILOG,
    LINK_BUFFER_BESIDE_SPRAM,
    LINK_MODULE,
    LINK_VERILOG,
    RESIDENT_PROGRAM,
    STREAMED_PROGRAM,
    CorePorts,
)
from nearfab.core.settings.device import DeviceSettings
from nearfab.shell import baud
from nearfab.shell.answer.table import AnswerSpec, Meaning
from nearfab.shell.camera.camera import CameraSpec
from nearfab.shell.link.link import Link, LinkSpec
from nearfab.shell.store import image
from nearfab.shell.store.pads import connect_memories
from nearfab.shell.store.store import Store, StoreSpec
from nearfab.sim.store import STORE_MODULE
from nearfab.toolchain import tools
from nearfab.toolchain.families import Family, family_of
from nearfab.toolchain.families.base import OpenFamily
from nearfab.toolchain.loader import WEIGHTS_FILE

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
    store: StoreSpec | None = None
    weights: bytes = b""
    """The identity of weights.bin, if there is a store."""
    groups: tuple[PinGroup, ...] = ()
    """The pins that it uses, besides those that every design does."""
    camera: CameraSpec | None = None

    def save_info(self, timing: baud.Timing) -> protocol.DeviceInfo:
        info = protocol.DeviceInfo(
            design=self.spec.design.hex(),
            board=self.family.board.name,
            baud=timing.baud,
            clock_mhz=timing.pll.mhz,
            buffer_bytes=self.spec.buffer_bytes,
            latency_cycles=self.latency_cycles,
            weights=self.weights.hex() or None,
            **self.spec.ports.model_dump(include=set(protocol.DeviceInfo.__annotations__)),
        )
        if "spi" in self.groups:
            info = replace(info, host="spi")
        if camera := self.camera:
            fields = camera.fields(info.bytes_per_second, timing.pll.mhz)
            view = camera.view
            info = replace(info, camera=view.sensor.name, camera_fit=view.fit, camera_fields=fields)
        info.save(self.folder / protocol.DEVICE_FILE)
        return info


def write_design(
    rtl: Path,
    board: Board,
    folder: Path,
    settings: DeviceSettings | None = None,
    latency_cycles: int = 0,
    *,
    fit: Fit = "crop",
    meaning: Meaning | None = None,
) -> Design:
    """Fills `folder` with Verilog, constraints and device.json: enough to simulate or to build.

    `fit` is how a camera's frames are brought to the core's shape, and `meaning` how they are
    answered.
    """
    settings = settings or DeviceSettings()
    core, description = _compiled(rtl, CORE_VERILOG), _compiled(rtl, CORE_PORTS)
    ports = CorePorts.model_validate_json(description)
    board = connected(board, settings, ports.classes)
    family, groups = family_of(board), pin_groups(settings)
    timings = baud.timings(family, settings)
    camera = CameraSpec.of(settings.camera, ports, fit, board.chip) if settings.camera else None
    answers = None
    if camera and board.answer:
        timings = _within(timings, camera.clocks_mhz, "The camera needs")
        answers = AnswerSpec.of(ports, meaning, len(board.answer.classes))
    buffer_bytes, spram = family.link.buffer_bytes, board.chip.sprams > 0
    store, weights = None, b""
    if ports.program:
        store = StoreSpec.of(board, ports.program, len(answers.table) if answers else 0)
        timings = _within(timings, store.clocks_mhz, "The board's memories need")
        groups += store.memories
        if ports.program.in_spram:
            # The room kept for a camera cannot depend on the picture, whose size follows from it.
            most = LINK_BUFFER_BESIDE_SPRAM // (2 if camera and camera.is_wide else 1)
            buffer_bytes, spram = min(buffer_bytes, most), False
        # One bitstream serves every program, whatever its logits mean.
        engine = ports.model_dump_json(exclude={"classes", "logit_exponent"})
        description = image.MAGIC + engine.encode()
    if camera and answers:
        description += f" {camera.view.sensor.name} {fit} {camera.speed} ".encode()
        description += answers.built_in
    if settings.host == "spi":
        description += b" spi"
    planned = baud.fastest(timings, board.chip.clock_mhz) or timings[0]
    digest = hashlib.sha256(b"%d %d " % (protocol.FORMAT, buffer_bytes) + description + core)
    hashed = digest.digest()[: protocol.DESIGN_BYTES]
    spec = LinkSpec(
        ports, hashed, planned.step_bits, buffer_bytes, spram, settings.host, camera, answers
    )
    if store:
        weights = _weights(rtl, spec, store)

    folder.mkdir(parents=True, exist_ok=True)
    if not folder.samefile(rtl):
        shutil.copyfile(rtl / CORE_VERILOG, folder / CORE_VERILOG)
    (folder / WEIGHTS_FILE).unlink(missing_ok=True)
    if weights:
        (folder / WEIGHTS_FILE).write_bytes(weights)
    constraints = family.constraints(groups)
    (folder / family.constraints_file).write_text("\n".join(constraints) + "\n")
    write_wiring(wiring_table(board, settings, ports.classes), folder)
    loaded = (store, image.identity(weights))
    design = Design(
        folder, family, spec, timings, planned, latency_cycles, *loaded, (*groups,), camera
    )
    write_verilog(design, planned)
    design.save_info(planned)
    return design


def write_program(design: Design, rtl: Path, latency_cycles: int) -> None:
    """Gives `rtl`, which holds another program for the design's engine, what a simulation needs."""
    assert design.store
    spec = replace(design.spec, ports=CorePorts.model_validate_json(_compiled(rtl, CORE_PORTS)))
    weights = _weights(rtl, spec, design.store)
    (rtl / WEIGHTS_FILE).write_bytes(weights)
    other = replace(design, folder=rtl, spec=spec, weights=image.identity(weights))
    replace(other, latency_cycles=latency_cycles).save_info(design.planned)


def _compiled(rtl: Path, name: str) -> bytes:
    try:
        return (rtl / name).read_bytes()
    except OSError as error:
        raise BadInput(f"{rtl} holds no compiled core: {error}") from None


def _within(timings: list[baud.Timing], mhz: tuple[float, float], who: str) -> list[baud.Timing]:
    slowest, fastest = mhz
    if suited := [timing for timing in timings if slowest <= timing.pll.mhz <= fastest]:
        return suited
    raise BadInput(
        f"{who} a clock from {slowest:.1f} to {fastest:g} MHz, and the "
        "settings allow none. Raise device.max_clock_mhz, or lower device.baud."
    )


def _weights(rtl: Path, link: LinkSpec, store: StoreSpec) -> bytes:
    resident, streamed = (_compiled(rtl, name) for name in (RESIDENT_PROGRAM, STREAMED_PROGRAM))
    word = store.program.word_bytes
    room = word * store.program.resident_words
    whole = len(resident) % word == len(streamed) % word == 0
    if not (whole and bool(room) <= len(resident) <= room):
        raise BadInput(f"The program in {rtl} does not suit the core beside it. Compile it again.")
    table = link.answers.table if link.answers else b""
    weights = image.weights_image(link.design, link.ports, resident, streamed, table)
    if len(weights) > store.flash_bytes:
        raise DoesNotFit(
            f"The weights take {len(weights):,} bytes, and the flash has room for "
            f"{store.flash_bytes:,}."
        )
    if store.sdram and len(streamed) > store.sdram.bytes:
        raise DoesNotFit(
            f"The weights take {len(streamed):,} bytes of SDRAM, of {store.sdram.bytes:,}."
        )
    return weights


def write_verilog(design: Design, timing: baud.Timing) -> None:
    """The store's module shares the link's file."""
    link, store = Link(design.spec), Store(design.store) if design.store else None
    modules = {
        LINK_VERILOG: rtlil.convert(link, name=LINK_MODULE, emit_src=False),
        "top.v": _top(design, link, store, timing),
    }
    if store:
        modules["store.v"] = rtlil.convert(store, name=STORE_MODULE, emit_src=False)
    script = []
    for name, text in modules.items():
        script += [f"read_rtlil <<rtlil\n{text}\nrtlil", "proc -norom", "flatten"]
        script += ["hierarchy -auto-top", "opt_clean", "memory_collect"]
        if isinstance(design.family, OpenFamily):
            script += ['setattr -set fsm_encoding "one-hot" w:*fsm_state']
        script += ["attrmap -modattr -remove top", f"write_verilog {name}", "design -reset"]
    tools.yosys(script, design.folder, "sources")
    if store:
        with (design.folder / LINK_VERILOG).open("a") as file:
            file.write((design.folder / "store.v").read_text())
    for name in ("sources.ys", "sources.log", "store.v"):
        (design.folder / name).unlink(missing_ok=True)


def _top(design: Design, link: Link, store: Store | None, timing: baud.Timing) -> str:
    m = Module()
    family, spec = design.family, design.store
    pins = {port: Signal(name=port) for port in family.pins.by_port}
    ports = family.board.ports(design.groups)
    pads = {port: IOPort(1, name=port) for port in ports if port not in pins}
    nets = _nets(link) | {port: pins[port] for port in ("rx", "tx")}
    clocks = (timing.pll, pins["oscillator"], nets["clk"], nets["locked"])
    if "sdram_clock" in pads:
        m.submodules.clock = family.pll_cell_with_sdram(*clocks, pads["sdram_clock"])
    else:
        m.submodules.clock = family.pll_cell(*clocks)
    m.d.comb += nets["step"].eq(family.baud_step(m, Const(timing.step, timing.step_bits)))
    m.d.comb += [pin.eq(1) for port, pin in pins.items() if port.startswith("high")]
    lit = {"life_led": nets["life"], "activity_led": nets["activity"]}
    family.drive_leds(m, {port: (pins[port], lit[port]) for port in lit if port in pins})
    _connect_header(m, family, nets, pads)

    m.submodules.link = Instance(LINK_MODULE, *_connections(link, nets))
    to_core = _connections(link, nets)
    if spec and store:
        engine = int.from_bytes(design.spec.design[: image.UNIT_BYTES], "little")
        shared = {name: nets[name] for name in ("clk", "core_rst")}
        shared |= {name.removeprefix("store_"): nets[name] for name in nets if "store_" in name}
        store_nets = _nets(store) | shared | {"engine": Const(engine, len(store.engine))}
        m.submodules.store = Instance(STORE_MODULE, *_connections(store, store_nets))
        to_core += [each for each in _connections(store, store_nets) if each[1] not in shared]
        connect_memories(m, spec, store_nets, pads)
    m.submodules.core = Instance(
        CORE_MODULE,
        *(
            ("o" if direction == "i" else "i", name.removeprefix("core_"), net)
            for direction, name, net in to_core
            if name.startswith("core_")
        ),
        i_clk=nets["clk"],
        i_s_axis_tlast=Const(0),
    )
    return rtlil.convert(m, name="top", ports=[*pins.values(), *pads.values()], emit_src=False)


def _connect_header(
    m: Module, family: Family, nets: Mapping[str, Value], pads: Mapping[str, IOPort]
) -> None:
    """A pin goes to the link's port of its name, or to the bit of it that its number gives."""
    outputs = dict(nets)
    if "answer_sure" in nets:
        lit = Cat(nets["answer_sure"], nets["answer_class"])
        outputs["answer_led"] = ~lit if family.pins.leds_active_low else lit
    for port, pad in pads.items():
        name = port.rstrip("0123456789")
        if name not in outputs:
            continue
        bit = outputs[name][int(port.removeprefix(name) or 0)]
        if is_input(port):
            m.submodules += IOBufferInstance(pad, i=bit)
        elif port == "camera_sda":
            m.submodules += IOBufferInstance(pad, o=Const(0), oe=~bit)
        else:
            m.submodules += IOBufferInstance(pad, o=bit, oe=nets.get(f"{port}_oe"))


def _nets(component: wiring.Component) -> dict[str, Value]:
    members = component.signature.members
    return {name: Signal(Shape.cast(members[name].shape), name=name) for name in members}


def _connections(
    component: wiring.Component, nets: Mapping[str, Value]
) -> list[tuple[str, str, Value]]:
    members = component.signature.members
    return [("i" if members[name].flow == wiring.In else "o", name, nets[name]) for name in members]
