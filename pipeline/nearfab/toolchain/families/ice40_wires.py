"""The wires of a routed iCE40 design, as nextpnr's netlist records them."""

import json
from pathlib import Path
from typing import Any, NamedTuple

Cell = dict[str, Any]


class Wire(NamedTuple):
    x: int
    y: int
    name: str

    @classmethod
    def parse(cls, text: str) -> "Wire":
        x, y, name = text.split("/", 2)
        return cls(int(x[1:]), int(y[1:]), name)

    def beside(self, name: str) -> "Wire":
        return Wire(self.x, self.y, name)


class Switch(NamedTuple):
    """What drives a wire, and the tile where the two meet."""

    source: Wire
    x: int
    y: int


def place_of(cell: Cell) -> Wire:
    return Wire.parse(cell["attributes"]["NEXTPNR_BEL"])


class Routes:
    """A net's attribute ROUTING repeats "wire;switch;strength". A root has no switch."""

    def __init__(self, path: Path) -> None:
        self._path, self._netlist = path, json.loads(path.read_bytes())
        (module,) = self._netlist["modules"].values()
        self.cells: list[Cell] = list(module["cells"].values())
        self.switches: dict[Wire, Switch] = {}
        self.roots: dict[int, Wire] = {}
        self.nets: dict[Wire, int] = {}
        self._attributes = {
            net["bits"][0]: net["attributes"]
            for net in module["netnames"].values()
            if net["attributes"].get("ROUTING", "").strip()
        }
        for net, attributes in self._attributes.items():
            fields = attributes["ROUTING"].split(";")
            for name, switch in zip(fields[::3], fields[1::3], strict=True):
                self._add(net, Wire.parse(name), switch)

    def connect(self, source: Wire, wire: Wire) -> None:
        """Within the tile of `wire`."""
        self.switches[wire] = Switch(source, wire.x, wire.y)
        self.nets[wire] = self.nets[source]

    def disconnect(self, wire: Wire) -> None:
        del self.switches[wire], self.nets[wire]

    def save(self) -> None:
        entries: dict[int, list[str]] = {net: [] for net in self._attributes}
        for wire, net in self.nets.items():
            name = ""
            if switch := self.switches.get(wire):
                source, target = (f"{end.x}.{end.y}.{end.name}" for end in (switch.source, wire))
                name = f"X{switch.x}/Y{switch.y}/{source}.->.{target}"
            entries[net].append(f"X{wire.x}/Y{wire.y}/{wire.name};{name};1")
        for net, attributes in self._attributes.items():
            attributes["ROUTING"] = ";".join(entries[net])
        self._path.write_text(json.dumps(self._netlist))

    def _add(self, net: int, wire: Wire, switch: str) -> None:
        """A switch is named as in "X1/Y2/3.4.source.->.5.6.target"."""
        self.nets[wire] = net
        if switch:
            tile = Wire.parse(switch)
            x, y, source = tile.name.partition(".->.")[0].split(".", 2)
            self.switches[wire] = Switch(Wire(int(x), int(y), source), tile.x, tile.y)
        else:
            self.roots[net] = wire
