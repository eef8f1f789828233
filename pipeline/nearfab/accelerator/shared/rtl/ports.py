"""Pixels in and logits out."""

import math

import numpy as np
from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from nearfab.accelerator.parts.arithmetic import resized, shape_of
from nearfab.accelerator.parts.counting import Loop
from nearfab.accelerator.shared.rtl.finisher import stores
from nearfab.accelerator.shared.spec import EngineSpec


class PixelReceiver(wiring.Component):
    """Packs one frame into words after each `start`. A row's last word is filled with padding."""

    def __init__(self, spec: EngineSpec, sample_bytes: int) -> None:
        self._spec, self._sample_bits = spec, 8 * sample_bytes
        pixels = stream.Signature(self._sample_bits * spec.image[2])
        super().__init__({"start": In(1), "i": In(pixels), "o": Out(stores(spec)), "busy": Out(1)})

    def elaborate(self, platform: None) -> Module:
        m = Module()
        spec, bits = self._spec, self._spec.widths.value_bits
        rows, columns, channels = spec.image
        pitch, taken, step = spec.image_pitch, spec.received_values * bits, Signal()
        group = math.lcm(pitch, spec.lanes) // pitch
        part = Loop(m, pitch // spec.received_values, step)
        column = Loop(m, -(-columns // group) * group, part.wraps)
        if spec.packs_image:
            fills_word = Loop(m, spec.lanes, step).last
        else:
            fills_word = column.count[: group.bit_length() - 1].all()
        row = Loop(m, rows, column.wraps)
        real = column.track(np.arange(column.length) < columns)
        m.d.sync += self.busy.eq(self.start | self.busy & ~row.wraps)

        values = Cat(self._value(m, channel, real) for channel in range(channels))
        word = Signal.like(self.o.word, reset_less=True)
        with m.If(step):
            newest = resized(values, pitch * bits).word_select(part.count, taken)
            m.d.sync += word.eq(Cat(word[taken:], newest))
        m.d.comb += [
            step.eq(self.busy & (self.i.valid | ~real)),
            self.i.ready.eq(self.busy & real & part.last),
            self.o.valid.eq(step & fills_word),
            self.o.ends_position.eq(1),
            self.o.ends_line.eq(column.last & part.last),
            self.o.word.eq(word),
        ]
        return m

    def _value(self, m: Module, channel: int, real: Value) -> Value:
        span, bits = self._spec.samples, self._spec.widths.value_bits
        sample = Signal(shape_of(span))
        m.d.comb += sample.eq(Mux(real, self.i.payload.word_select(channel, self._sample_bits), 0))
        return resized(sample, bits) ^ Const(span.signed << bits - 1, bits)


class LogitSender(wiring.Component):
    """Puts a logit together from one lane of the words that it is given, and offers it."""

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        super().__init__(
            {
                "start": In(1),
                "valid": In(1),
                "word": In(spec.lanes * spec.widths.value_bits),
                "ends": In(1),
                "ends_frame": In(1),
                "o": Out(stream.Signature(spec.widths.logit_bits)),
                "last": Out(1),
            }
        )

    def elaborate(self, platform: None) -> Module:
        m = Module()
        bits = self._spec.widths.value_bits
        lane, logit = Signal(range(self._spec.lanes)), Signal.like(self.o.payload, reset_less=True)
        m.d.comb += self.o.payload.eq(logit)
        with m.If(self.o.ready):
            m.d.sync += self.o.valid.eq(0)
        with m.If(self.start):
            m.d.sync += lane.eq(0)
        with m.If(self.valid):
            m.d.sync += logit.eq(Cat(logit[bits:], self.word.word_select(lane, bits)))
            m.d.sync += [self.o.valid.eq(self.ends), self.last.eq(self.ends_frame)]
            m.d.sync += lane.eq(lane + self.ends)
        return m
