"""Seeded faults on the line between the driver and a simulated board."""

import random
from collections import Counter

from nearfab.board.driver import Device, DeviceError

KINDS = ("drop", "double", "corrupt", "flip", "short", "noise", "reset", "pause", "dead")


class FaultyLine:
    """A Pipe on which `strike` plans one fault, some bytes ahead in either direction."""

    def __init__(self, board):
        self.board, self.now, self.close = board, board.now, board.close
        self._pipe = board.host_pipe()
        self.struck = True
        self._mute_until = 0

    def strike(self, kind, rng, outbound_bytes, inbound_bytes):
        self._kind, self._rng, self.struck, self._mute_until = kind, rng, False, 0
        self._outbound = kind != "reset" and rng.random() < 0.5
        self._ahead = rng.randrange(outbound_bytes if self._outbound else inbound_bytes)

    def write(self, data):
        self._pipe.write(self._through(data, outbound=True))

    def read(self):
        return self._through(self._pipe.read(), outbound=False)

    def _through(self, data, outbound):
        if self.now() < self._mute_until:
            return b""
        if self.struck or outbound != self._outbound:
            return data
        if self._ahead >= len(data):
            self._ahead -= len(data)
            return data
        self.struck, rng = True, self._rng
        before, byte, after = data[: self._ahead], data[self._ahead], data[self._ahead + 1 :]
        if self._kind == "reset":
            self.board.restart()
        elif self._kind in ("pause", "dead"):
            self._mute_until = self.now() + (rng.uniform(0, 2e-3) if self._kind == "pause" else 1e9)
            return before
        instead = {
            "drop": [],
            "double": [byte, byte],
            "corrupt": [rng.choice([byte ^ rng.randrange(1, 256), rng.randrange(0xD4, 0xD8)])],
            "flip": [byte ^ 1 << rng.randrange(8)],
            "noise": list(rng.randbytes(rng.randrange(2, 40))),
        }
        if self._kind == "short":
            return before + after[rng.randrange(1, 30) :]
        return before + bytes(instead.get(self._kind, [byte])) + after


class RoughWires:
    """Faults that only SPI has: lost and extra clock edges, and a select that comes and goes."""

    def __init__(self, board, seed):
        self._board, self._rng, self.faults = board, random.Random(seed), 0

    def transfer(self, data):
        board, rng = self._board, self._rng
        if rng.random() > len(data) / 3000:
            return board.transfer(data)
        self.faults += 1
        if rng.random() < 0.5:
            return board.transfer(data, bits=rng.randrange(8 * len(data)))
        # From here to the end of the transfer, both directions are some bits out of step.
        at, slip = rng.randrange(len(data)), rng.randrange(1, 8)
        late = (int.from_bytes(data[at:]) >> slip).to_bytes(len(data) - at)
        received = board.transfer(data[:at] + late)
        early = int.from_bytes(received[at:]) << slip & 256 ** len(late) - 1
        return received[:at] + early.to_bytes(len(late))


def run_faults(board, images, expected, count, timeout):
    """Counts the outcomes of `count` faults, and gives the longest time to a named failure."""
    line, outcomes, slowest = FaultyLine(board), Counter(), 0.0
    device = Device(line, board.info, timeout)
    reply_bytes = board.info.classes * board.info.logit_bytes
    for seed in range(count):
        rng = random.Random(seed)
        batch = rng.sample(range(len(images)), 4)
        kind = KINDS[seed % len(KINDS)]
        line.strike(kind, rng, 4 * (board.info.image_bytes + 4), 4 * (reply_bytes + 4))
        start, faults = line.now(), len(device.faults)
        try:
            right = (device.logits(images[batch]) == expected[batch]).all()
            noticed = "recovered" if len(device.faults) > faults else "harmless"
            outcomes[noticed if right else "wrong"] += 1
        except DeviceError:
            outcomes["named" if kind == "dead" else "gave up"] += 1
            slowest = max(slowest, line.now() - start)
        outcomes["missed"] += not line.struck
    return outcomes, slowest
