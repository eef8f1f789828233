"""What is known to be wrong or unsafe in results that earlier versions made."""

import json
from collections.abc import Iterator

from nearfab.runner.folder import RunFolder
from nearfab.runner.record import Record

# How much longer than nextpnr says an iCE40 path can be: overall, and through a DSP's output.
_ICE40_SLOWDOWN, _ICE40_DSP_NS = 1.04, 2.0
_ECP5_RAM_MHZ = 139
_TRAILING, _LEAST_IMAGES = 0.03, 100


def known_faults(folder: RunFolder, record: Record) -> list[str]:
    if record.figures.get("method") == "8 bits, from the ranges in the file":
        return [
            "0.3.0 rounded this int8 model again with no check of its answers, and may have lost "
            "accuracy. Quantize it again with --rebuild."
        ]
    if record.made_by != "0.2.0" or not folder.is_whole(record):
        return []
    if "bitstream/device.json" in record.files:
        return [
            f"The bitstream from 0.2.0 is unsafe: {reason}. To build a safe one from the same "
            "core, delete the bitstream folder and run `nearfab bitstream`."
            for reason in _bitstream_faults(folder, record)
        ]
    warned = record.sections.get("data", {}).get("warnings", ())
    if any("also training images" in warning for warning in warned):
        return [
            "The test accuracy from 0.2.0 reads too high, since its test split holds copies of "
            "training images. --rebuild leaves them out."
        ]
    if record.stage == "train" and _trails_nearest_neighbours(folder, record):
        return [
            "The model from 0.2.0 is less accurate than nearest neighbours, probably because its "
            "augmentation changed labels. Train it again with --rebuild."
        ]
    return []


def _trails_nearest_neighbours(folder: RunFolder, trained: Record) -> bool:
    estimated = folder.record("estimate")
    if not estimated or trained.figures["images"] < _LEAST_IMAGES:
        return False
    return trained.figures["accuracy"] < estimated.figures["accuracy"] - _TRAILING


def _bitstream_faults(folder: RunFolder, record: Record) -> Iterator[str]:
    files, firmware = folder.root / "bitstream", record.sections.get("firmware", {})
    device = json.loads((files / "device.json").read_bytes())
    clock = device["clock_mhz"]
    if (files / "top.pcf").exists():
        longest_ns = _ICE40_SLOWDOWN * 1e3 / firmware["fmax_mhz"]
        if 1e3 / clock < longest_ns + _ICE40_DSP_NS * bool(firmware["dsps"]):
            yield (
                "its clock has no margin for delays that nextpnr leaves out, so it may give wrong "
                "answers on slow silicon"
            )
    if (files / "top.lpf").exists():
        pins = (files / "top.lpf").read_text()
        is_ulx3s = 'SITE "G2"' in pins and 'SITE "M1"' in pins
        if is_ulx3s and 'SITE "L2"' not in pins:
            yield (
                "it does not hold the ESP32's GPIO0 high, so that chip's stock firmware can "
                "replace the design seconds after it is loaded"
            )
        if clock > _ECP5_RAM_MHZ:
            yield f"above {_ECP5_RAM_MHZ} MHz, the clock's pulses may be too short for block RAM"
    if device["baud"] == 8_000_000:
        yield "FTDI bridges are unstable at its 8 Mbaud"
    if device["board"] == "upduino3":
        yield "it drives pin 16, which the USB bridge also drives whenever a program asserts DTR"
    if device["board"] == "tangnano9k":
        yield "it sets its LED pins to 3.3 V in a 1.8 V bank"
