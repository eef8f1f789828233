"""What `device.camera` and `device.host` take of a board: its pins, and room in its chip."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Protocol

from nearfab.core.board import Board, PinGroup
from nearfab.core.errors import BadInput
from nearfab.core.settings import Settings

WIRING_FILE = "wiring.json"

# Logic cells and block RAMs on an iCE40, beyond a serial link's. Elsewhere a register takes no
# cell of its own but an adder takes more, and the sum is much the same.
_CAMERA_ROOM = {"ov7670": (470, 5), "hm01b0": (430, 4)}
_ANSWER_ROOM = (450, 1)
_SPI_ROOM = (0, 0)

_INPUTS: tuple[str, ...] = ("camera_pclk", "camera_href", "camera_vsync", "camera_data")
_INPUTS += ("spi_sck", "spi_cs", "spi_mosi")
_NOTES = {
    "camera_xclk": "XCLK, or MCLK",
    "camera_scl": "SIOC, or SCL",
    "camera_sda": "SIOD, or SDA. Open drain: add a 4.7 kOhm pull-up if the module has none",
    "camera_href": "HREF, or LVLD",
    "camera_vsync": "VSYNC, or FVLD",
    "spi_sck": "Mode 0",
    "spi_cs": "Active low",
    "spi_miso": "Floats while spi_cs is high",
    "answer_valid": "Rises once for each answer",
    "answer_sure": "Low if the picture is none of the classes",
    "answer_class0": "The lowest bit of the class's number",
}


class Peripherals(Protocol):
    """The device's settings, or what device.json says of a bitstream."""

    @property
    def camera(self) -> str | None: ...

    @property
    def host(self) -> str | None: ...


@dataclass(frozen=True)
class Wire:
    signal: str
    direction: Literal["in", "out"]
    """As the FPGA sees it."""
    pin: str
    header: str
    note: str


def pin_groups(peripherals: Peripherals) -> list[PinGroup]:
    groups: list[PinGroup] = ["camera", "answer"] if peripherals.camera else []
    return [*groups, "spi"] if peripherals.host == "spi" else groups


def is_input(port: str) -> bool:
    return port.startswith(_INPUTS)


def equipped(board: Board, peripherals: Peripherals) -> Board:
    """The board as the planner must see it: with room kept for what is switched on."""
    if not pin_groups(peripherals):
        return board
    connected(board, peripherals, classes=2)
    rooms = [_SPI_ROOM] * (peripherals.host == "spi")
    if peripherals.camera:
        rooms += [_CAMERA_ROOM[peripherals.camera], _ANSWER_ROOM]
    luts, brams = map(sum, zip(*rooms, strict=True))
    chip = board.chip
    reserved = {
        "reserved_luts": chip.reserved_luts + luts,
        "reserved_brams": chip.reserved_brams + brams,
    }
    return board.model_copy(update={"chip": chip.model_copy(update=reserved)})


def suited_to_camera(settings: Settings, is_imported: bool) -> Settings:
    """Unless told otherwise, training sees pictures as the camera will: in their proportions, and
    in grey if the sensor is. A frame rate is that of the answers."""
    if not settings.device.camera:
        return settings
    from nearfab.core.camera import SENSORS

    sensor, firmware = SENSORS[settings.device.camera], settings.firmware
    if rate := firmware.frames_per_second:
        firmware = firmware.model_copy(update={"frames_per_second": sensor.core_rate_for(rate)})
    defaults: dict[str, object] = {"fit": "crop"}
    if not (sensor.has_colour or is_imported):
        defaults["channels"] = 1
    data = settings.data
    unset = {name: value for name, value in defaults.items() if name not in data.model_fields_set}
    return settings.model_copy(update={"data": data.model_copy(update=unset), "firmware": firmware})


def connected(board: Board, peripherals: Peripherals, classes: int) -> Board:
    """The board with just the answer pins that these classes need. Refuses any clash."""
    groups = pin_groups(peripherals)
    for group in groups:
        if getattr(board, group) is None:
            setting = "device.host = spi" if group == "spi" else "device.camera"
            raise BadInput(
                f"{setting} needs pins, and the file of {board.name} has no [{group}] table. "
                "Add one to a copy of it (docs/boards.md), or choose another --board."
            )
    if peripherals.camera and (answer := board.answer):
        bits = max(classes - 1, 1).bit_length()
        if bits > len(answer.classes):
            raise BadInput(
                f"{classes} classes need {bits} answer pins, and {board.name} has "
                f"{len(answer.classes)}. Add pins to answer.classes in a copy of its file."
            )
        used = {"classes": answer.classes[:bits], "leds": answer.leds[: bits + 1]}
        board = board.model_copy(update={"answer": answer.model_copy(update=used)})
    if groups:
        _refuse_clashes(board, groups)
    return board


def _refuse_clashes(board: Board, groups: list[PinGroup]) -> None:
    # The memories are soldered to their pins, whether or not a design uses them.
    memories: list[PinGroup] = ["flash", "sdram"]
    users: dict[str, str] = {}
    for port, pin in board.ports([*(m for m in memories if getattr(board, m)), *groups]).items():
        if users.setdefault(pin, port) != port:
            raise BadInput(
                f"On {board.name}, {users[pin]} and {port} are both on pin {pin}. Move one of "
                "them in a copy of the board's file."
            )
    for group in groups:
        table = getattr(board, group)
        for port, pin in table.by_port.items():
            bank = board.wiring()[0].volts_of(port, pin)
            if bank != table.volts and "_led" not in port:
                raise BadInput(
                    f"On {board.name}, {port} is on pin {pin}, whose bank is at {bank} V, but "
                    f"{group}.volts is {table.volts}. Use a pin at that level, or a level shifter."
                )


def wiring_table(board: Board, peripherals: Peripherals, classes: int) -> list[Wire]:
    """What the user must connect, besides ground and the module's supply."""
    board = connected(board, peripherals, classes)
    return [
        Wire(
            port,
            "in" if is_input(port) else "out",
            pin,
            board.header.get(pin, ""),
            _NOTES.get(port, ""),
        )
        for group in pin_groups(peripherals)
        for port, pin in getattr(board, group).by_port.items()
        if "_led" not in port
    ]


def write_wiring(wires: list[Wire], folder: Path) -> None:
    (folder / WIRING_FILE).unlink(missing_ok=True)
    if wires:
        (folder / WIRING_FILE).write_text(json.dumps([*map(asdict, wires)], indent=1) + "\n")
