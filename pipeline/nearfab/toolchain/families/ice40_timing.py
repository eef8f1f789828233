"""Times a routed iCE40 UltraPlus design again, wire by wire.

nextpnr's own figure is a few percent too high, and far too high where a DSP starts the longest
path. It gives a DSP's output 0.1 ns and every RAM's input 0.1 ns, and it times a LUT by its inputs
as they were before the router permuted them. A margin that covered the worst of this would cost
every design a seventh of its clock.

Delays are in picoseconds, for the slowest silicon, from IceStorm's timings_up5k.txt.
"""

import re
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter

from nearfab.toolchain.families.ice40_wires import Cell, Routes, Switch, Wire, place_of

DEVICES = ("up3k", "up5k")

_CLOCK_JITTER = 100
# By the LUT's physical input.
LUT_DELAYS = (1285, 1232, 1206, 875)
_LUT_SETUP = (1232, 1060, 981, 729)
_TO_CARRY = {1: 676, 2: 610}
_CARRY = 279
_RESET_SETUP = 530
_GLOBAL_BUFFER = 1590 + 279
# A span wire, by the number of tiles that the signal travels on it.
_SPANS = {
    "sp4_h": (252, 305, 345, 398, 544),
    "sp4_v": (345, 345, 451, 583, 649),
    "sp12_h": (332, 305, 385, 411, 491, 583, 649, 742, 875, 981, 1073, 1193, 1232),
    "sp12_v": (199, 212, 305, 332, 411, 530, 583, 636, 795, 835, 875, 914, 1232),
}
# A span that a cell drives, wherever the signal leaves it.
_OUTPUT_DRIVERS = {"sp4": 649, "sp12": 1232}
_SPAN12_TO_SPAN4, _IO_SPAN = 848, 742
_IO_ROWS = (0, 31)
# The multiplexer that drives each other kind of wire. The first that matches counts.
_MULTIPLEXERS = {
    r"local_": 1100,
    r"glb2local_": 583,
    r"carry_in_mux": 557,
    r".*_lut$": 0,
    r".*:(cen|.CLKE)$": 702,
    r".*:(s_r|RE|WE|latch)$": 636,
    r"": 663,
}
_CLOCK_TO_OUTPUT = {
    "ICESTORM_LC": 1391,
    "ICESTORM_RAM": 1179,
    "ICESTORM_SPRAM": 1822,
    "SB_IO": 1006,
}
_SETUP = {"ICESTORM_RAM": 517, "ICESTORM_SPRAM": 404, "SB_IO": 203}
# A DSP's ports. Each pair has the delay without the port's own register, and with it.
_DSP_OUTPUT, _DSP_OPERAND, _DSP_CARRY, _DSP_CONTROL = (10840, 2120), (6504, 291), 4577, 2762


class Graph:
    """The delays between the wires of a routed design."""

    def __init__(self, routes: Routes) -> None:
        self._switches, self._roots = routes.switches, routes.roots
        self._arcs: dict[Wire, dict[Wire, int]] = defaultdict(dict)
        self._launches: dict[Wire, int] = {}
        self._setups: list[tuple[Wire, int]] = []
        for wire, switch in self._switches.items():
            self._arcs[wire][switch.source] = self._switch_delay(wire, switch)

        # A net's ends outside the logic tiles. They are not told apart, which errs to safety.
        logic = {place_of(cell)[:2] for cell in routes.cells if cell["type"] == "ICESTORM_LC"}
        self._block_inputs: dict[int, list[Wire]] = defaultdict(list)
        for wire in self._switches:
            if ":" in wire.name and wire[:2] not in logic:
                self._block_inputs[routes.nets[wire]].append(wire)
        for cell in routes.cells:
            if cell["type"] == "ICESTORM_LC":
                self._add_logic_cell(cell)
            else:
                self._add_block(cell)

        self.arrivals: dict[Wire, int] = {}
        """When each wire settles at the latest, after the clock's edge. Sources come first."""
        for wire in TopologicalSorter(self._arcs).static_order():
            through = (self.arrivals[source] + delay for source, delay in self._arcs[wire].items())
            self.arrivals[wire] = max(through, default=self._launches.get(wire, 0) + _CLOCK_JITTER)
        self.longest_path = max(self.arrivals.get(wire, 0) + setup for wire, setup in self._setups)

    def slacks(self) -> dict[Wire, int]:
        """How much later each wire could settle before the longest path grew."""
        to_go: dict[Wire, int] = defaultdict(int)
        for wire, setup in self._setups:
            to_go[wire] = max(to_go[wire], setup)
        for wire in reversed(self.arrivals):
            for source, delay in self._arcs[wire].items():
                to_go[source] = max(to_go[source], to_go[wire] + delay)
        return {wire: self.longest_path - at - to_go[wire] for wire, at in self.arrivals.items()}

    def _switch_delay(self, wire: Wire, switch: Switch) -> int:
        """A span's delay depends on where the signal leaves it, so it counts on the way out."""
        if switch.source.name.endswith("_lut"):
            # The router made a wire of a spare LUT.
            return LUT_DELAYS[self._physical_input(switch.source)]
        travel = self._span_delay(switch.source, switch) if _span(switch.source.name) else 0
        if _span(wire.name):
            return travel
        return travel + _multiplexer(wire.name)

    def _span_delay(self, span: Wire, leaving: Switch) -> int:
        entering = self._switches[span]
        kind, before = _span(span.name), _span(entering.source.name)
        if kind.startswith("sp4") and before.startswith("sp12"):
            return _SPAN12_TO_SPAN4
        if kind.startswith("sp4") and before and entering.y in _IO_ROWS:
            return _IO_SPAN
        if not before:
            return _OUTPUT_DRIVERS[kind.partition("_")[0]]
        tiles = max(abs(leaving.x - entering.x), abs(leaving.y - entering.y))
        delays = _SPANS[kind]
        return delays[min(tiles, len(delays) - 1)]

    def _physical_input(self, logical: Wire) -> int:
        return int(self._switches[logical].source.name[-1])

    def _add_logic_cell(self, cell: Cell) -> None:
        tile = place_of(cell)
        index, parameters = int(tile.name[-1]), cell["parameters"]
        output, carry = (tile.beside(f"lutff_{index}:{name}") for name in ("out", "cout"))
        registered, carries = (int(parameters[name], 2) for name in ("DFF_ENABLE", "CARRY_ENABLE"))
        for logical in range(4):
            wire = tile.beside(f"lutff_{index}:in_{logical}_lut")
            if wire not in self._switches:
                continue
            physical = self._physical_input(wire)
            if carries and physical in _TO_CARRY:
                self._arcs[carry][wire] = _TO_CARRY[physical]
            if registered:
                self._setups.append((wire, _LUT_SETUP[physical]))
            elif _depends_on(int(parameters["LUT_INIT"], 2), logical):
                self._arcs[output][wire] = LUT_DELAYS[physical]
        if carries and cell["connections"].get("CIN"):
            before = f"lutff_{index - 1}:cout" if index else "carry_in_mux"
            self._arcs[carry][tile.beside(before)] = _CARRY
        if registered:
            self._launches[output] = _CLOCK_TO_OUTPUT[cell["type"]]
            self._setups.append((tile.beside("lutff_global:cen"), 0))
            self._setups.append((tile.beside("lutff_global:s_r"), _RESET_SETUP))

    def _add_block(self, cell: Cell) -> None:
        ports = {port: nets[0] for port, nets in cell["connections"].items() if nets}
        if cell["type"] == "SB_GB":
            tile, net = place_of(cell), ports["GLOBAL_BUFFER_OUTPUT"]
            if net in self._roots:
                self._arcs[self._roots[net]][tile.beside("fabout")] = _GLOBAL_BUFFER
            return
        for port, net in ports.items():
            if net not in self._roots:
                continue
            if cell["port_directions"][port] == "output":
                self._launches[self._roots[net]] = _clock_to_output(cell, port)
            else:
                self._setups += ((wire, _setup(cell, port)) for wire in self._block_inputs[net])


@cache
def _multiplexer(name: str) -> int:
    return next(delay for kind, delay in _MULTIPLEXERS.items() if re.match(kind, name))


@cache
def _span(name: str) -> str:
    """A wire's key in _SPANS, or "" for another kind of wire."""
    match = re.match(r"sp(?:an)?(4|12)_(?:r_)?([hv])", name)
    return f"sp{match[1]}_{match[2]}" if match else ""


@cache
def _depends_on(table: int, index: int) -> bool:
    return any((table >> row ^ table >> (row ^ 1 << index)) & 1 for row in range(16))


def _clock_to_output(cell: Cell, port: str) -> int:
    if cell["type"] != "ICESTORM_DSP":
        return _CLOCK_TO_OUTPUT.get(cell["type"], 0)
    if not port.startswith("O_"):
        return _DSP_CARRY
    half = "TOP" if int(port[2:]) >= 16 else "BOT"
    settings = {name: int(bits, 2) for name, bits in cell["parameters"].items()}
    # An output is the adder, the accumulator, an 8x8 product or the 16x16 product.
    registered = (0, 1, settings[f"{half}_8x8_MULT_REG"], settings["PIPELINE_16x16_MULT_REG2"])
    return _DSP_OUTPUT[registered[settings[f"{half}OUTPUT_SELECT"]]]


def _setup(cell: Cell, port: str) -> int:
    if cell["type"] != "ICESTORM_DSP":
        return _SETUP.get(cell["type"], 0)
    if re.match(r"[ABCD]_\d", port):
        return _DSP_OPERAND[int(cell["parameters"][f"{port[0]}_REG"], 2)]
    return _DSP_CONTROL
