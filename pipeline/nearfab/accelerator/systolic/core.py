"""The systolic array, behind an AXI4-Stream face.

samples --> buffer --> unit --> unit --> unit ...
              ^          |        |        |
              +-- tails <-- scaler <-- OR tree --> logits

A value moves one unit on in each cycle, so the units finish their sums one cycle apart. The
totals leave in that order with no buffer between, and the next layer starts on the first of them.
"""

import operator
from collections.abc import Iterable
from functools import reduce

import numpy as np
from amaranth.hdl import Cat, Module, Mux, Signal, Value, signed
from amaranth.lib import wiring
from amaranth.lib.fifo import SyncFIFOBuffered

from nearfab.accelerator.parts.arithmetic import delay, delay_valid, register, resized
from nearfab.accelerator.parts.axi import axi_ports
from nearfab.accelerator.parts.counting import Loop
from nearfab.accelerator.parts.dsps import WIDE_LATENCY, wide_product, within
from nearfab.accelerator.systolic.array import FAN_IN, Array
from nearfab.accelerator.systolic.steps import Flow, build_steps, finish
from nearfab.core.ports import CorePorts


class SystolicCore(wiring.Component):
    """It holds one frame at a time, and its queue has room for all logits, so nothing stalls."""

    def __init__(self, array: Array, ports: CorePorts) -> None:
        self._array, self._ports = array, ports
        super().__init__(axi_ports(ports))

    def elaborate(self, platform: None) -> Module:
        m = Module()
        array, common = self._array, self._array.common
        fabric, layers = common.fabric, common.chain.layers
        stores, address = Signal(), Signal(range(common.starts[-1] + 1))
        stored = Signal(common.values.bits, reset_less=True)
        ends_frame, count = Signal(), Signal.like(address)
        step, read, ends, emits = self._walk(m, count, ends_frame)
        # A write is seen by reads two cycles later, so `count` lags behind `address`.
        for counter, advance in ((address, stores), (count, delay_valid(m, stores, 1))):
            m.d.sync += counter.eq(Mux(ends_frame, 0, counter + advance))

        value = common.buffer.build(m, read, (address, stored, stores))
        value = register(m, Mux(delay_valid(m, step, common.buffer.latency), value, 0))
        value = delay(m, value, array.entry_cycles - common.buffer.latency - 1)
        totals = self._units(m, step, ends, within(m, value, common.values))
        emits = delay_valid(m, emits, array.total_cycles)
        valid, scaled = common.scaler.build(m, emits, totals)

        flows = [build_steps(m, fabric, common.chain.first_steps, *self._receive(m))]
        for layer, is_its in zip(layers, self._turns(m, valid), strict=True):
            rounded = finish(m, layer.scaling.tail, valid & is_its, scaled)
            flows.append(build_steps(m, fabric, layer.steps, *rounded))
        self._send(m, *flows.pop())
        # Each layer starts to give values only after the one before has given its last.
        gated = (resized(value, len(stored)) & on.replicate(len(stored)) for on, value in flows)
        m.d.sync += [stores.eq(Cat(on for on, _ in flows).any()), stored.eq(_either(gated))]
        return m

    def _walk(self, m: Module, count: Value, ends_frame: Signal) -> tuple[Value, ...]:
        """Reads each pass's inputs as soon as `count` says that they are there.

        Returns the step, its address, whether it ends a pass, and a cycle for each unit after that.
        """
        passes, step, ends = self._array.passes, Signal(), Signal()
        turn, address = Loop(m, len(passes), ends), Signal.like(count)
        is_last = address == turn.track([each.addresses[-1] for each in passes])
        following = turn.track([each.addresses.start for each in (*passes[1:], passes[0])])
        # A pass must not end while the totals of the one before are still leaving.
        leaving = Signal(range(self._array.units + 1))
        m.d.comb += [
            step.eq((address != count) & ~(is_last & leaving.any())),
            ends.eq(step & is_last),
            ends_frame.eq(turn.wraps),
        ]
        with m.If(step):
            m.d.sync += address.eq(Mux(is_last, following, address + 1))
        others = turn.track([len(each.units) - 1 for each in passes])
        m.d.sync += leaving.eq(Mux(ends, others, leaving - leaving.any()))
        return step, address, ends, ends | leaving.any()

    def _units(self, m: Module, step: Value, ends: Value, value: Value) -> Value:
        """`value` is zero where there was no step. Returns each total in its cycle, or zero."""
        array, common = self._array, self._array.common
        bits = common.sums.signed_bits
        product_bits = min((common.values * common.weights).signed_bits, bits)
        is_fresh = Signal(init=1)
        with m.If(step):
            m.d.sync += is_fresh.eq(ends)
        fresh = delay(m, is_fresh, array.entry_cycles + WIDE_LATENCY)
        ended = delay_valid(m, ends, array.entry_cycles + WIDE_LATENCY + 1)
        totals = []
        for weight in self._weights(m, step):
            product, _ = wide_product(m, value, weight, product_bits)
            total = Signal(signed(bits), reset_less=True, name="total")
            m.d.sync += total.eq(Mux(fresh, product, total + product))
            totals.append(total.as_unsigned() & ended.replicate(bits))
            value, fresh, ended = register(m, value), register(m, fresh), delay_valid(m, ended, 1)
        for _ in range(array.tree_cycles):
            starts = range(0, len(totals), FAN_IN)
            totals = [register(m, _either(totals[at : at + FAN_IN])) for at in starts]
        return totals[0]

    def _weights(self, m: Module, step: Value) -> list[Value]:
        """Each unit's, a cycle later than the one before."""
        array, bits = self._array, self._array.common.weights.signed_bits
        codes, found, time = array.weights() % (1 << bits), [], 0
        for units, rom in array.groups:
            due = array.entry_cycles + units.start - rom.latency
            step, time = delay_valid(m, step, due - time), due
            words = (codes[:, units] << bits * np.arange(len(units))).sum(axis=1)
            word = rom.build(m, Loop(m, array.rows, step).count, None, words.tolist())
            weights = (word.word_select(at, bits).as_signed() for at in range(len(units)))
            found += [delay(m, weight, at) for at, weight in enumerate(weights)]
        return found

    def _turns(self, m: Module, valid: Value) -> list[Value]:
        """For each layer, whether the next total is one of its own."""
        layers = self._array.common.chain.layers
        unit, wraps = Signal(range(max(layer.units for layer in layers))), Signal()
        turn = Loop(m, len(layers), wraps)
        m.d.comb += wraps.eq(valid & (unit == turn.track([layer.units - 1 for layer in layers])))
        with m.If(valid):
            m.d.sync += unit.eq(Mux(wraps, 0, unit + 1))
        return [turn.count == at for at in range(len(layers))]

    def _receive(self, m: Module) -> Flow:
        """A sample in each cycle."""
        rows, columns, channels = self._ports.shape
        is_open = Signal(init=1)
        channel = Loop(m, channels, is_open & self.s_axis_tvalid)
        with m.If(Loop(m, rows * columns, channel.wraps).wraps):
            m.d.sync += is_open.eq(0)
        with m.If(self.m_axis_tvalid & self.m_axis_tready & self.m_axis_tlast):
            m.d.sync += is_open.eq(1)
        m.d.comb += self.s_axis_tready.eq(is_open & channel.last)
        sample = self.s_axis_tdata.word_select(channel.count, 8 * self._ports.sample_bytes)
        sample = register(m, sample, self._array.common.chain.samples)
        return delay_valid(m, channel.advance, 1), sample

    def _send(self, m: Module, valid: Value, logit: Value) -> None:
        classes = self._ports.classes
        m.submodules.logits = queue = SyncFIFOBuffered(width=len(logit), depth=max(classes, 2))
        free = ~self.m_axis_tvalid | self.m_axis_tready
        m.d.comb += [queue.w_en.eq(valid), queue.w_data.eq(logit), queue.r_en.eq(free)]
        oldest = queue.r_data.as_signed() if logit.shape().signed else queue.r_data
        with m.If(free):
            m.d.sync += [self.m_axis_tvalid.eq(queue.r_rdy), self.m_axis_tdata.eq(oldest)]
        sent = Loop(m, classes, self.m_axis_tvalid & self.m_axis_tready)
        m.d.comb += self.m_axis_tlast.eq(sent.last)


def _either(values: Iterable[Value]) -> Value:
    return reduce(operator.or_, values)
