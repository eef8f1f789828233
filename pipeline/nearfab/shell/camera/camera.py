"""The whole camera: from a sensor's pins to frames that are either whole or not answered."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from amaranth import Cat, Const, Module, Mux, ResetInserter, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from nearfab.accelerator.parts.counting import Loop
from nearfab.core.camera import BASE_MHZ, SENSORS, Fit, View, speed_of
from nearfab.core.chip import Chip
from nearfab.core.errors import BadInput
from nearfab.core.ports import CorePorts
from nearfab.shell.camera.fifo import Fifo
from nearfab.shell.camera.receiver import Receiver
from nearfab.shell.camera.registers import script_for
from nearfab.shell.camera.scaler import Scaler
from nearfab.shell.camera.set_up import SetUp
from nearfab.toolchain.families import fabric_of

CAMERA_PINS = {
    "camera_xclk": Out(1),
    "camera_scl": Out(1, init=1),
    "camera_sda": Out(1, init=1),
    "camera_pclk": In(1),
    "camera_href": In(1),
    "camera_vsync": In(1),
    "camera_data": In(8),
}
"""A high `camera_sda` lets that pin float."""

_NARROW_COLUMNS = 128
_FIELDS = (1, 2, 4, 8)
# A link also carries escapes and headers.
_USABLE_SHARE = 0.85
# Longer than the four cycles that a weight store needs.
_ABORT_CYCLES = 8


@dataclass(frozen=True)
class CameraSpec:
    view: View
    speed: int = 1
    """The design's clock in units of BASE_MHZ, at most. Dividers follow from it."""
    block_bytes: int = 512
    """What one block RAM holds."""

    @classmethod
    def of(cls, sensor: str, ports: CorePorts, fit: Fit, chip: Chip) -> Self:
        if ports.sample_bytes != 1:
            raise BadInput("device.camera needs a network that takes pixels of eight bits.")
        block_bytes = math.prod(fabric_of(chip).bram_shapes[-1]) // 8
        return cls(View(SENSORS[sensor], ports.shape, fit), speed_of(chip), block_bytes)

    @property
    def clocks_mhz(self) -> tuple[float, float]:
        """The design's clocks that keep the sensor's within its limits."""
        sensor = self.view.sensor
        return sensor.least_xclk_mhz * sensor.xclk_cycles * self.speed, BASE_MHZ * self.speed

    @property
    def is_wide(self) -> bool:
        """Whether its rows take up to two more of an iCE40's block RAMs than the planner keeps."""
        return self.view.channels == 3 and self.view.shape[1] > _NARROW_COLUMNS

    @property
    def fifo_bytes(self) -> int:
        row = self.view.shape[1] * self.view.channels
        return max(self.block_bytes, 1 << row.bit_length())

    def fields(self, bytes_per_second: float, clock_mhz: float) -> int:
        """How many frames must share a picture's rows, for a link of this rate to keep up."""
        view = self.view
        row = view.shape[1] * view.channels
        sent = bytes_per_second * _USABLE_SHARE * view.channels / view.shape[2]
        per_line = sent * view.sensor.line_cycles * self.speed / (clock_mhz * 1e6)

        def overflows(lines: list[int]) -> bool:
            waiting = 0.0
            for gap in np.diff(lines, prepend=0):
                waiting = max(waiting - gap * per_line, 0) + row
                if waiting >= self.fifo_bytes:
                    return True
            return False

        ends = view.axes[0].ends.tolist()
        enough = (n for n in _FIELDS if not any(overflows(ends[at::n]) for at in range(n)))
        return next(enough, _FIELDS[-1])


class Camera(wiring.Component):
    """While `run` is high it feeds `pixels` to the core, one frame at a time.

    A frame's length is known only at its end, so its logits must wait for `whole`. If it turns out
    wrong, `core_rst` wipes it from the core. Frames that begin before `answered` are dropped.

    While `capture` is high instead, the next frame goes to `samples`, and then `captured` rises.
    `field` is a phase and a mask of three bits: only rows that match are sent.

    `status` has 16 bits that count dropped frames, 8 that count broken ones, and protocol.Sensor.
    """

    def __init__(self, spec: CameraSpec) -> None:
        self._spec = spec
        super().__init__(
            {
                **CAMERA_PINS,
                "run": In(1),
                "pixels": Out(stream.Signature(8 * spec.view.shape[2])),
                "core_rst": Out(1, init=1),
                "whole": Out(1),
                "answered": In(1),
                "capture": In(1),
                "field": In(6),
                "samples": Out(stream.Signature(8)),
                "captured": Out(1),
                "status": Out(32),
            }
        )

    def join_pins(self, m: Module, outer: wiring.Component) -> None:
        """To a component that has CAMERA_PINS as well."""
        for name, member in CAMERA_PINS.items():
            ours, theirs = getattr(self, name), getattr(outer, name)
            m.d.comb += ours.eq(theirs) if member.flow == In else theirs.eq(ours)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        spec, view = self._spec, self._spec.view
        script = script_for(view.sensor.name, view.channels == 3)
        m.submodules.set_up = set_up = SetUp(script, spec.speed)
        m.submodules.receiver = receiver = Receiver(view)
        m.submodules.scaler = scaler = Scaler(view, receiver)
        m.submodules.fifo = fifo = ResetInserter(self.core_rst)(Fifo(spec.fifo_bytes))

        with m.If(Loop(m, view.sensor.xclk_cycles * spec.speed // 2, Const(1)).last):
            m.d.sync += self.camera_xclk.eq(~self.camera_xclk)
        m.d.comb += [
            self.camera_scl.eq(set_up.scl),
            self.camera_sda.eq(set_up.sda),
            receiver.enable.eq(set_up.running),
            receiver.pclk.eq(self.camera_pclk),
            receiver.href.eq(self.camera_href),
            receiver.vsync.eq(self.camera_vsync),
            receiver.data.eq(self.camera_data),
            scaler.field.eq(Mux(self.capture, self.field, 0)),
        ]
        m.d.sync += set_up.alive.eq(scaler.ends & scaler.right_length & set_up.running)

        taking, busy, spoiled = Signal(), Signal(), Signal()
        dropped, broken, drops, breaks = Signal(16), Signal(8), Signal(), Signal()
        good = scaler.right_length & ~(taking & fifo.overflowed)
        m.d.comb += [
            fifo.i.payload.eq(scaler.o.payload),
            fifo.i.valid.eq(scaler.o.valid & taking),
            self.status.eq(Cat(dropped, broken, set_up.running & ~set_up.missing, set_up.missing)),
        ]
        m.d.sync += [
            drops.eq(scaler.begins & self.run & (busy | self.core_rst)),
            breaks.eq(scaler.ends & ~good),
            spoiled.eq(scaler.ends & ~good & taking),
            dropped.eq(dropped + drops),
            broken.eq(broken + breaks),
        ]
        with m.If(scaler.begins & ~busy):
            m.d.sync += Cat(taking, busy).eq(0b11)
        with m.If(scaler.ends & taking):
            m.d.sync += [taking.eq(0), self.whole.eq(good)]
        with m.If(self.answered & self.run | self.core_rst):
            m.d.sync += Cat(taking, busy, self.whole).eq(0)

        was_running, waited = Signal(), Signal(range(_ABORT_CYCLES))
        m.d.sync += was_running.eq(self.run)
        with m.If(~(self.run | self.capture) | (self.run != was_running) | spoiled & self.run):
            m.d.sync += [self.core_rst.eq(1), waited.eq(0)]
        with m.Elif(self.core_rst):
            m.d.sync += [self.core_rst.eq(~waited.all()), waited.eq(waited + 1)]
        over = busy & ~taking & (fifo.empty | ~self.whole)
        m.d.sync += self.captured.eq(self.capture & ~self.core_rst & over)
        self._hand_out(m, fifo)
        return m

    def _hand_out(self, m: Module, fifo: Fifo) -> None:
        """Bytes as they are to `samples`, or gathered into pixels."""
        view, byte = self._spec.view, fifo.o.payload
        offered = fifo.o.valid & ~self.core_rst
        step, channel = Signal(), Signal(view.shape[2], init=1)
        with m.If(self.core_rst):
            m.d.sync += channel.eq(1)
        with m.Elif(step):
            m.d.sync += channel.eq(channel.rotate_left(1))
        last = channel[-1] if len(channel) > 1 else Const(1)
        ready = Mux(self.run, self.pixels.ready | ~last, self.samples.ready)
        pixel = byte.replicate(view.shape[2])
        if view.channels == 3:
            earlier = Signal(16, reset_less=True)
            with m.If(offered & ~last):
                m.d.sync += earlier.eq(Cat(earlier[8:], byte))
            pixel = Cat(earlier, byte)
        m.d.comb += [
            step.eq(offered & ready),
            fifo.o.ready.eq(ready & (last | (view.channels == 3))),
            self.pixels.payload.eq(pixel),
            self.pixels.valid.eq(offered & self.run & last),
            self.samples.payload.eq(byte),
            self.samples.valid.eq(offered & ~self.run & ~self.captured),
        ]
