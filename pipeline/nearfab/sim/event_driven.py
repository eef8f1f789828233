"""Lays a flat netlist of LUTs, registers, multipliers and memories out for hw/sim/gates.cpp."""

import ctypes
from collections import defaultdict
from dataclasses import dataclass, field
from enum import IntEnum
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from nearfab.core.errors import GateFailed
from nearfab.core.files import HW
from nearfab.sim import native
from nearfab.sim.memories import Memories
from nearfab.sim.netlist_cpp import (
    SPI_CLOCK_TO_LOGIC,
    Bit,
    Bits,
    Json,
    numbers,
    ones_at_start,
    ports_of,
)
from nearfab.sim.pads import INPUTS, OUTPUTS

FLATTEN = [
    "proc",
    "opt_expr -mux_bool",
    "opt_clean",
    "flatten -noscopeinfo",
    "opt_expr -mux_bool",
    "opt_dff -nodffe -nosdff",
    SPI_CLOCK_TO_LOGIC,
    "async2sync",
    "wreduce t:$mul",
    "opt_clean",
    "memory_share -nosat -nowiden",
    "memory_collect",
    "dffunmap",
    "techmap -dont_map $mul",
    "opt_expr -undriven -mux_undef",
    "opt_clean",
    "setundef -zero",
    "abc -lut 6 -script +strash;if",
    "opt_clean -purge",
]
"""Yosys commands that leave only the cells that the simulator knows."""

_SETTINGS = ("a", "b", "c", "d", "first_port", "end_port")
_NODE = np.dtype(
    [(name, "u8") for name in ("inputs", "outputs", "value")]
    + [(name, "u4") for name in ("kind", "first_net", *_SETTINGS)]
)


class _Kind(IntEnum):
    INPUT, LUT, MULTIPLY, READ, REGISTER, WRITE, PROBE = range(7)


@dataclass(eq=False)
class _Node:
    """As in gates.cpp."""

    kind: _Kind
    inputs: Bits
    outputs: Bits
    value: int = 0
    settings: tuple[int, ...] = ()
    memory_ports: list["_Node"] = field(default_factory=list)


def open_board(
    module: Json, clock: Bits, memories: Memories | None, pins: dict[str, Bits]
) -> tuple[ctypes.CDLL, int]:
    """The library and handle for a SimulatedBoard. `clock` has the nets that carry the clock."""
    netlist = _Netlist(module, clock)
    inputs = [_Node(_Kind.INPUT, [], pins[name], settings=(len(pins[name]),)) for name in INPUTS]
    probes = [_Node(_Kind.PROBE, pins[name], []) for name in OUTPUTS]
    arrays = netlist.arrays([*inputs, *netlist.ordered(), *probes])
    library = ctypes.CDLL(str(native.library(HW / "sim" / "gates.cpp", ["-O2"])))
    library.board_open.restype = ctypes.c_void_p
    pairs = [(ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(len(array))) for array in arrays]
    arguments = [argument for pair in pairs for argument in pair]
    return library, library.board_open(*arguments, *(memories.cycle if memories else (None, None)))


class _Netlist:
    def __init__(self, module: Json, clock: Bits) -> None:
        self._nodes: list[_Node] = []
        self._memory: list[int] = []
        self._ones, self._clock = ones_at_start(module), clock
        for cell in module["cells"].values():
            self._add(cell["type"], cell["connections"], numbers(cell["parameters"]))

    def ordered(self) -> list[_Node]:
        clocked = [node for node in self._nodes if node.kind >= _Kind.REGISTER]
        logic = [node for node in self._nodes if node.kind < _Kind.REGISTER]
        drivers = {net: node for node in logic for net in node.outputs}
        graph = {node: [drivers[net] for net in node.inputs if net in drivers] for node in logic}
        try:
            return [*TopologicalSorter(graph).static_order(), *clocked]
        except CycleError:
            raise GateFailed("The circuit has a combinational loop.") from None

    def arrays(self, nodes: list[_Node]) -> list[Any]:
        number = {node: at for at, node in enumerate(nodes)}
        sinks: dict[Bit, list[int]] = defaultdict(list)
        rows = []
        nets: Bits = []
        ports: list[int] = []
        for at, node in enumerate(nodes):
            for bit, net in enumerate(node.inputs):
                sinks[net].append(at * 64 + bit)
            span = (len(ports), len(ports) + len(node.memory_ports))
            ports += [number[port] for port in node.memory_ports]
            constants = sum(1 << bit for bit, net in enumerate(node.inputs) if net == "1")
            initial = node.kind == _Kind.REGISTER and node.outputs[0] in self._ones
            settings = (*node.settings, 0, 0, 0, 0)[:4]
            rows.append((constants, initial, node.value, node.kind, len(nets), *settings, *span))
            nets += node.outputs
        starts = list(accumulate((len(sinks[net]) for net in nets), initial=0))
        words = (starts, [sink for net in nets for sink in sinks[net]], ports)
        return [
            np.array(rows, _NODE),
            *(np.array(values, np.uint32) for values in words),
            np.array(self._memory, np.uint64),
        ]

    def _add(self, kind: str, pins: dict[str, Bits], settings: Json) -> None:
        if kind == "$lut":
            self._nodes.append(_Node(_Kind.LUT, pins["A"], pins["Y"], settings["LUT"]))
        elif kind == "$_DFF_P_":
            self._require_clock(pins["C"])
            self._nodes.append(_Node(_Kind.REGISTER, pins["D"], pins["Q"]))
        elif kind == "$_FF_":
            self._nodes.append(_Node(_Kind.REGISTER, pins["D"], pins["Q"], settings=(1,)))
        elif kind == "$mul":
            a, b, product = pins["A"], pins["B"], pins["Y"]
            sizes = (len(a), len(b), settings["A_SIGNED"], len(product))
            self._nodes.append(_Node(_Kind.MULTIPLY, a + b, product, 0, sizes))
        elif kind == "$mem_v2":
            self._add_memory(pins, settings)
        else:
            raise GateFailed(f"The circuit has a {kind} cell, which nearfab never puts there.")

    def _add_memory(self, pins: dict[str, Bits], settings: Json) -> None:
        depth, width, start = settings["SIZE"], settings["WIDTH"], len(self._memory)
        contents = settings["INIT"].replace("x", "0").zfill(depth * width)
        self._memory += [
            int(contents[at - width : at], 2) for at in range(len(contents), 0, -width)
        ]
        ports: list[_Node] = []
        reads = (ports_of(pins, "RD", pin, settings) for pin in ("ADDR", "DATA"))
        for address, data in zip(*reads, strict=True):
            ports.append(_Node(_Kind.READ, address, data, start, (depth,)))
        writes = (ports_of(pins, "WR", pin, settings) for pin in ("CLK", "ADDR", "DATA", "EN"))
        for clock, address, data, enables in zip(*writes, strict=True):
            # A node has one enable, so each run of bits that share one is a node.
            for enable, run in groupby(range(width), enables.__getitem__):
                bits = list(run)
                inputs = [enable, *address, *(data[bit] for bit in bits)]
                sizes = (depth, len(address), bits[0], len(bits))
                if enable != "0":
                    self._require_clock(clock)
                    ports.append(_Node(_Kind.WRITE, inputs, [], start, sizes, ports))
        self._nodes += ports

    def _require_clock(self, nets: Bits) -> None:
        if not set(nets) <= set(self._clock):
            raise GateFailed("Part of the circuit is not clocked by the PLL.")
