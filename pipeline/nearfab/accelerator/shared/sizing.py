"""Sizes the memories round an array, for a network and a board.

Sizes go in coarse steps, so that a retrained network, or another like it, gets the same engine.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from nearfab.accelerator.limits import Limits
from nearfab.accelerator.parts.dsps import DSP_PORT_BITS
from nearfab.accelerator.parts.ram import SPRAM_BITS, BlockRam
from nearfab.accelerator.shared import timing
from nearfab.accelerator.shared.compiler import passes
from nearfab.accelerator.shared.costs import engine_luts
from nearfab.accelerator.shared.lowering import operations
from nearfab.accelerator.shared.operations import widths_for
from nearfab.accelerator.shared.plan import SharedPlan
from nearfab.accelerator.shared.profile import layer_plans
from nearfab.accelerator.shared.program import runs_of
from nearfab.accelerator.shared.schedule import Schedule, find_schedule
from nearfab.accelerator.shared.spec import USUAL_LOOKUP_SLOTS, EngineSpec, power_of_two
from nearfab.core.board import SPRAM_WORDS
from nearfab.core.errors import DoesNotFit
from nearfab.core.integer import IntegerNetwork, Span
from nearfab.core.network import Conv
from nearfab.core.ports import FRAMING_BYTES, LINK_BUFFER_BESIDE_SPRAM, ProgramPorts
from nearfab.toolchain.families import fabric_of

_MAP_SHARE, _WORTH_RESIDENCE = 1 / 3, 1.03
"""Block RAM that is spread over the whole chip does the same, so more is taken only if it pays."""
_DEEPEST_CACHE, _DEEPEST_RAM = 1 << 12, 1 << 18


class Sizing:
    def __init__(self, model: IntegerNetwork, limits: Limits) -> None:
        self._model, self._limits, self._chip = model, limits, limits.chip
        self._fabric = fabric_of(limits.chip)
        self._image, self._work = operations(model)
        self._widths = widths_for(self._image, self._work)
        convs = {conv.name: conv for conv in model.network.convs}
        names = dict.fromkeys(each.layer for each in self._work)
        self._macs = {
            name: model.network.layer_macs(convs[name]) for name in names if name in convs
        }
        self._convs, self._block_bits = convs, math.prod(self._fabric.bram_shapes[-1])
        self._weight_bits = sum(
            each.weights[0].size * Span.around(each.weights[0]).signed_bits for each in self._work
        )

    def least_cycles(self, lanes: int, units: int) -> float:
        """About. A word gives a unit only the inputs of its own group."""

        def useful_lanes(conv: Conv) -> int:
            inputs = conv.weights.shape[2]
            return min(inputs, lanes) if inputs * conv.groups >= lanes else lanes

        return (
            sum(macs / useful_lanes(self._convs[name]) for name, macs in self._macs.items()) / units
        )

    def shortage(self, lanes: int, units: int) -> str:
        """Of the array with the least memory. Empty if that fits."""
        spec = self._smallest(lanes, units)
        return self._limits.shortage(self._luts(spec), self._least_brams(spec), spec.multipliers)

    def plan(self, lanes: int, units: int) -> SharedPlan:
        if shortage := self.shortage(lanes, units):
            raise DoesNotFit(f"It needs {shortage}")
        self._require_flash(self._least_bytes, "weights take at least")
        spec, schedule = self._with_image(self._smallest(lanes, units))
        spec = self._with_lookups(self._with_cache(spec))
        found = passes(spec, schedule, self._pace(spec) * self._is_mostly_streamed(spec))
        runs = [runs_of(spec, each) for each in found]
        work = [timing.work_of(spec, each, run) for each, run in zip(found, runs, strict=True)]
        options = [
            (memories, blocks, *timing.timed(spec, found, runs, work, memories))
            for memories, blocks in self._memories(spec, sum(run.words for run in runs))
        ]
        enough = _WORTH_RESIDENCE * min(times.interval for *_, times in options)
        memories, resident_brams, streamed, times = next(
            option for option in options if option[-1].interval <= enough
        )
        luts, brams = self._luts(spec), self._brams(spec) + resident_brams
        self._limits.require(luts, brams, spec.multipliers)
        return SharedPlan(
            model=self._model,
            chip=self._chip,
            layers=layer_plans(spec, self._macs, found, runs, work, streamed, times),
            interval_cycles=times.interval,
            multipliers=spec.multipliers,
            luts=luts,
            dsps=spec.dsp_units * lanes // self._dsp_products,
            brams=brams,
            spec=spec,
            passes=found,
            streamed=streamed,
            memories=memories,
            latency=times.latency,
        )

    @cached_property
    def _least_bytes(self) -> int:
        """A bound that refuses a huge network before it is compiled: each weight's own bits."""
        if not self._chip.flash or self._weight_bits < 8 * self._chip.flash.bytes:
            return 0
        kernels = (each.weights[0] for each in self._work)
        return sum(int(np.frexp(each)[1].sum() + (each > 0).sum()) for each in kernels) // 8

    @property
    def _dsp_products(self) -> int:
        return 2 if self._fabric.dual_multiplier else 1

    def _smallest(self, lanes: int, units: int) -> EngineSpec:
        """With the least of each memory."""
        widths, chip = self._widths, self._chip
        port = 8 if self._fabric.dual_multiplier else DSP_PORT_BITS - 1
        in_dsps = chip.dsps * self._dsp_products // lanes
        fits_dsps = max(widths.value_bits, widths.weight_bits) <= port
        # Half of the single-port RAMs are for the program, or else for the link.
        in_spram = 0 < lanes * widths.value_bits <= chip.sprams // 2 * SPRAM_BITS
        depth = self._fabric.bram_shapes[0][1]
        return EngineSpec(
            self._fabric,
            self._image.shape,
            self._image.span,
            widths,
            lanes,
            units,
            dsp_units=min(in_dsps, units) * fits_dsps,
            cache_rows=depth,
            map_words=SPRAM_WORDS if in_spram else depth,
            maps_in_spram=in_spram,
            lookup_slots=power_of_two(min(self._tables(lanes), units)) if widths.lookup_bits else 0,
        )

    def _tables(self, lanes: int) -> int:
        """The most that one operation looks up. Pixels that share a word take one for padding."""
        return max(
            len(each.lookup.tables) + (2 * each.units <= lanes)
            for each in self._work
            if each.lookup
        )

    def _with_lookups(self, spec: EngineSpec) -> EngineSpec:
        """With the usual number of slots if there is room, so that other networks fit as well."""
        while 0 < spec.lookup_slots < USUAL_LOOKUP_SLOTS:
            more = replace(spec, lookup_slots=2 * spec.lookup_slots)
            if not self._has_room(more) or more.table_parts > spec.table_parts:
                break
            spec = more
        return spec

    def _with_image(self, spec: EngineSpec) -> tuple[EngineSpec, Schedule]:
        *quicker, roomiest = self._ways_to_store(spec)
        for way in quicker:
            with suppress(DoesNotFit):
                return self._with_maps(way)
        return self._with_maps(roomiest)

    def _ways_to_store(self, spec: EngineSpec) -> list[EngineSpec]:
        """Each makes more room for maps, and takes longer."""
        ways = [spec]
        if self._program_in_spram(spec):
            banks = self._chip.sprams * SPRAM_BITS // (spec.lanes * spec.widths.value_bits)
            larger = replace(spec, map_words=banks * SPRAM_WORDS, has_resident=False)
            ways += [larger] * (self._has_room(larger) and larger.word_bits == spec.word_bits)
        # One address walks all sources of an operation, and other maps are never packed.
        is_alone = all(len(each.sources) == 1 for each in self._work if self._image in each.sources)
        packings = (False, True) if is_alone and spec.image_pitch > spec.image[2] else (False,)
        return [replace(way, packs_image=packs) for way in ways for packs in packings]

    def _with_maps(self, spec: EngineSpec) -> tuple[EngineSpec, Schedule]:
        if spec.maps_in_spram:
            return spec, find_schedule(spec, self._image, self._work, spec.map_words)
        depths = _depths(spec.map_words, _DEEPEST_RAM)
        fitting = [depth for depth in depths if self._has_room(replace(spec, map_words=depth))]
        share = _MAP_SHARE * self._limits.brams
        modest = [n for n in fitting if replace(spec, map_words=n).map_ram.blocks <= share]
        try:
            schedule = find_schedule(spec, self._image, self._work, max(modest, default=0))
        except DoesNotFit:
            schedule = find_schedule(spec, self._image, self._work, max(fitting, default=0))
        return replace(spec, map_words=_coarsest(fitting, schedule.words)), schedule

    def _has_room(self, spec: EngineSpec) -> bool:
        return self._least_brams(spec) <= self._limits.brams

    def _least_brams(self, spec: EngineSpec) -> int:
        return self._brams(spec) + self._ram_blocks(spec, 1) * (not self._program_in_spram(spec))

    def _with_cache(self, spec: EngineSpec) -> EngineSpec:
        """Deep enough for the longest sum that is used at several positions, if there is room."""
        longest = max(
            (
                each.weights[0][..., 0].size / spec.lanes
                for each in self._work
                if each.output.shape[0] * each.output.shape[1] > 1
            ),
            default=0,
        )
        while spec.pass_rows < longest and spec.cache_rows < _DEEPEST_CACHE:
            deeper = replace(spec, cache_rows=2 * spec.cache_rows)
            if not self._has_room(deeper):
                break
            spec = deeper
        return spec

    def _require_flash(self, size: int, what: str) -> None:
        sizes = [memory.bytes for memory in (self._chip.flash, self._chip.sdram) if memory]
        if sizes and size + FRAMING_BYTES > min(sizes):
            raise DoesNotFit(
                f"Its {what} {size:,} bytes, and the flash has room for {min(sizes):,}"
            )

    def _pace(self, spec: EngineSpec) -> float:
        """The cycles for a streamed word."""
        memory = self._chip.sdram or self._chip.flash
        return spec.word_bits / memory.bits_per_cycle if memory else 0

    def _is_mostly_streamed(self, spec: EngineSpec) -> bool:
        if self._program_in_spram(spec):
            resident_bits = spec.has_resident * SPRAM_WORDS * spec.word_bits
        else:
            resident_bits = (self._limits.brams - self._brams(spec)) * self._block_bits
        return self._weight_bits > 2 * resident_bits

    def _program_in_spram(self, spec: EngineSpec) -> bool:
        fits = spec.word_bits <= self._chip.sprams // 2 * SPRAM_BITS
        return bool(self._chip.flash) and spec.maps_in_spram and fits

    def _ram_blocks(self, spec: EngineSpec, words: int) -> int:
        return BlockRam(self._fabric, spec.word_bits, words).blocks

    def _luts(self, spec: EngineSpec) -> int:
        outside = [memory for memory in (self._chip.flash, self._chip.sdram) if memory]
        return engine_luts(spec) + sum(memory.luts for memory in outside)

    def _brams(self, spec: EngineSpec) -> int:
        """All but the resident program's."""
        # The weight store has a FIFO, and the flash's start-up script.
        store = self._ram_blocks(spec, 1) + 1 if self._chip.flash else 0
        link = 8 * LINK_BUFFER_BESIDE_SPRAM // self._block_bits
        return spec.brams + store + link * self._program_in_spram(spec)

    def _memories(self, spec: EngineSpec, words: int) -> list[tuple[ProgramPorts | None, int]]:
        """The ways to keep a program, each with the block RAMs that it takes, fewest first."""
        chip, size = self._chip, words * spec.word_bits // 8
        free, shallowest = self._limits.brams - self._brams(spec), self._fabric.bram_shapes[0][1]
        if not chip.flash:
            if (blocks := self._ram_blocks(spec, words)) > free:
                room = max(free, 0) * self._block_bits // 8
                raise DoesNotFit(
                    f"Its program takes {size:,} bytes, the block RAM has room for {room:,}, and "
                    "the board file describes no flash"
                )
            return [(None, blocks)]
        self._require_flash(size, "program takes")
        memories = ProgramPorts(
            word_bytes=spec.word_bits // 8,
            resident_words=SPRAM_WORDS * spec.has_resident,
            in_spram=self._program_in_spram(spec),
            streamed_from="sdram" if chip.sdram else "flash",
            cycles_per_word=self._pace(spec),
            prefetch_words=shallowest,
        )
        if memories.in_spram:
            return [(memories, 0)]
        fitting = [
            n for n in _depths(shallowest, _DEEPEST_RAM) if self._ram_blocks(spec, n) <= free
        ]
        return [
            (memories.model_copy(update={"resident_words": depth}), self._ram_blocks(spec, depth))
            for depth in (shallowest, _coarsest(fitting, min(words, fitting[-1])))
        ]


def _depths(least: int, most: int) -> list[int]:
    """Four to an octave."""
    depths = [least]
    while depths[-1] < most:
        depths.append(depths[-1] + max(power_of_two(depths[-1] + 1) // 8, least))
    return depths


def _coarsest(depths: list[int], least: int) -> int:
    """A power of two if there is room for one, and otherwise just enough."""
    return min((n for n in depths if n >= least), key=lambda n: (n.bit_count() > 1, n))
