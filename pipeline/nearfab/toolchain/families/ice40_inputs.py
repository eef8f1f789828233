"""Moves each late signal of a routed iCE40 design to a faster input of its LUT.

A LUT's fourth input is 0.35 ns faster than the others. nextpnr's router permutes inputs as suits
its wiring, and does not know that, so a long path loses about 5% of the clock. Only the last
switches inside a tile change here. nextpnr permutes the tables to match as it writes the bitstream.

A signal reaches an input through one of its tile's local tracks, local_gG_T. That track serves
either inputs 0 and 2 of a LUT or inputs 1 and 3. Its twin, with the lowest bit of G flipped, serves
the other two, and can take nearly all of the same sources.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path

from nearfab.toolchain.families.ice40_timing import LUT_DELAYS, Graph
from nearfab.toolchain.families.ice40_wires import Cell, Routes, Wire, place_of

_ROUNDS = 6
# Free tracks are few, so they go only to paths that are within this share of the longest.
NEAR_CRITICAL = 0.12


def speed_up(routed: Path, enough_mhz: float) -> float:
    """Leaves the fastest assignment that it finds in `routed`, and returns its frequency."""
    routes = Routes(routed)
    graph = Graph(routes)
    best = first = graph.longest_path
    kept = dict(routes.switches), dict(routes.nets)
    for _ in range(_ROUNDS):
        if 1e6 / best >= enough_mhz or not _Round(routes, graph).run():
            break
        graph = Graph(routes)
        if graph.longest_path < best:
            best, kept = graph.longest_path, (dict(routes.switches), dict(routes.nets))
    routes.switches, routes.nets = kept
    if best < first:
        routes.save()
    return 1e6 / best


class _Round:
    """One pass over the LUTs, with the times as they were at its start."""

    def __init__(self, routes: Routes, graph: Graph) -> None:
        self._routes, self._graph = routes, graph
        self._slacks = graph.slacks()
        self._readers = Counter(switch.source for switch in routes.switches.values())

    def run(self) -> bool:
        """Whether anything moved."""
        luts = filter(None, map(self._movable_inputs, self._routes.cells))
        by_slack = sorted((min(map(self._slacks.__getitem__, inputs)), inputs) for inputs in luts)
        limit = NEAR_CRITICAL * self._graph.longest_path
        return sum(self._improve(inputs) for slack, inputs in by_slack if slack < limit) > 0

    def _movable_inputs(self, cell: Cell) -> tuple[Wire, ...]:
        """A LUT's logical inputs. A carry chain has fixed ones, so its cells have none."""
        if cell["type"] != "ICESTORM_LC" or int(cell["parameters"]["CARRY_ENABLE"], 2):
            return ()
        tile = place_of(cell)
        wires = (tile.beside(f"lutff_{tile.name[-1]}:in_{index}_lut") for index in range(4))
        inputs = tuple(wire for wire in wires if wire in self._routes.switches)
        pins = {self._source(wire) for wire in inputs}
        plain = all(self._source(pin).name.startswith("local_") for pin in pins)
        return inputs if plain and len(pins) == len(inputs) else ()

    def _source(self, wire: Wire) -> Wire:
        return self._routes.switches[wire].source

    def _improve(self, inputs: Sequence[Wire]) -> bool:
        now = tuple(int(self._source(wire).name[-1]) for wire in inputs)
        tracks = [self._source(self._source(wire)) for wire in inputs]
        arrivals = [self._graph.arrivals[wire] for wire in inputs]

        def cost(pins: Sequence[int]) -> tuple[int, int]:
            latest = max(time + LUT_DELAYS[pin] for time, pin in zip(arrivals, pins, strict=True))
            return latest, sum(pin % 2 != old % 2 for pin, old in zip(pins, now, strict=True))

        for pins in sorted(permutations(range(4), len(inputs)), key=cost):
            if cost(pins)[0] >= cost(now)[0]:
                break
            if new_tracks := self._tracks_for(tracks, now, pins):
                self._move(inputs, pins, new_tracks)
                return True
        return False

    def _tracks_for(
        self, tracks: Sequence[Wire], now: Sequence[int], pins: Sequence[int]
    ) -> list[tuple[Wire, Wire]] | None:
        """For each input, a track that reaches its new pin, and that track's source."""
        chosen = []
        for track, old, pin in zip(tracks, now, pins, strict=True):
            source = self._source(track)
            if pin % 2 != old % 2:
                track = _twin(track)
                holder = self._routes.switches.get(track)
                leaving = track in tracks and self._readers[track] == 1
                leaving = leaving and pins[tracks.index(track)] % 2 != now[tracks.index(track)] % 2
                free = holder is None or holder.source == source or leaving
                if not (free and _reaches_twins(source, track)):
                    return None
            # The carry chain has the place of these tracks in the fourth input's multiplexer.
            if pin == 3 and track.name in ("local_g0_0", "local_g0_1"):
                return None
            chosen.append((track, source))
        return chosen

    def _move(
        self, inputs: Sequence[Wire], pins: Sequence[int], tracks: Sequence[tuple[Wire, Wire]]
    ) -> None:
        routes = self._routes
        for wire in inputs:
            pin = self._source(wire)
            track = self._source(pin)
            routes.disconnect(pin)
            self._readers[track] -= 1
            if not self._readers[track]:
                routes.disconnect(track)
        for wire, index, (track, source) in zip(inputs, pins, tracks, strict=True):
            pin = wire.beside(f"{wire.name.partition(':')[0]}:in_{index}")
            routes.connect(source, track)
            routes.connect(track, pin)
            routes.connect(pin, wire)
            self._readers[track] += 1


def _twin(track: Wire) -> Wire:
    group, number = track.name.removeprefix("local_g").split("_")
    return track.beside(f"local_g{int(group) ^ 1}_{number}")


def _reaches_twins(source: Wire, track: Wire) -> bool:
    """All do but the global nets, and the short vertical spans of the next column."""
    if source.name.startswith(("sp4_v", "span4_vert")):
        return source.x == track.x
    return not source.name.startswith(("glb", "sp4_r", "span4_horz_"))
