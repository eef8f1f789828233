"""The host's side of the protocol, from one reset of the link until its first fault.

Deployment bundles carry this module, so it needs nothing but NumPy.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from nearfab.board import protocol
from nearfab.board.pipes import Pipe
from nearfab.board.protocol import DeviceInfo, Kind, Packet, Status

_MAX_IN_FLIGHT = protocol.NUMBERS - 1
# Unread replies wait in the bridge and in the operating system, which hold about this much.
_REPLY_BYTES_IN_FLIGHT = 4096


class Fault(Exception):
    """Something that a reset of the link may cure."""


class Session:
    """Starts with a `control` request. The reply is a `status`, after a CAPTURE's `samples`."""

    def __init__(self, pipe: Pipe, info: DeviceInfo, patience: float, control: Packet) -> None:
        self._pipe, self._info, self._patience = pipe, info, patience
        self._received = bytearray()
        self._number = control.number
        request = control.encode()
        pipe.write(protocol.RESTART + request)
        payload = self._await_reply(control)
        start = len(payload) - info.status_bytes if control.kind == Kind.CAPTURE else 0
        self.samples, self.status = payload[:start], Status(payload[start:])
        # Bytes since the reset: sent, and known to have left the device's buffer.
        self._sent = self._taken = len(request)
        self._credited = 0

    def classify(self, images: NDArray[Any]) -> Iterator[bytes]:
        info = self._info
        reply_bytes = info.classes * info.logit_bytes
        depth = min(_MAX_IN_FLIGHT, 2 + _REPLY_BYTES_IN_FLIGHT // reply_bytes)
        unsent = bytearray()
        ends: deque[int] = deque()
        queued = 0
        deadline = self._pipe.now() + self._patience
        while ends or queued < len(images):
            while queued < len(images) and len(ends) < depth and len(unsent) < info.window_bytes:
                number = (self._number + len(ends)) % protocol.NUMBERS
                unsent += Packet(Kind.IMAGE, number, images[queued].tobytes()).encode()
                ends.append(self._sent + len(unsent))
                queued += 1
            self._send(unsent)
            # A reply that has arrived counts, however late the host is to look at it.
            overdue = self._pipe.now() > deadline
            for reply in self._replies():
                if not ends or (reply.kind, reply.number) != (Kind.IMAGE, self._number):
                    raise Fault("a reply came out of sequence")
                if len(reply.payload) != reply_bytes:
                    raise Fault("a reply had the wrong length")
                self._number = (self._number + 1) % protocol.NUMBERS
                self._taken = max(self._taken, ends.popleft())
                yield reply.payload
                overdue, deadline = False, self._pipe.now() + self._patience
            if overdue:
                raise Fault("it stopped answering")

    def _send(self, unsent: bytearray) -> None:
        room = self._taken + self._info.window_bytes - self._sent
        if data := bytes(unsent[:room]):
            self._pipe.write(data)
            self._sent += len(data)
            del unsent[:room]

    def _replies(self) -> Iterator[Packet]:
        data, rejected, _ = self._pipe.read().partition(bytes([protocol.RESET]))
        self._credited += data.count(protocol.CREDIT) * self._info.credit_bytes
        if self._credited > self._sent:
            raise Fault("it sent more credits than it had bytes")
        self._taken = max(self._taken, self._credited)
        for packet in self._packets(data):
            if packet is None:
                raise Fault("a reply failed its CRC")
            yield packet
        if rejected:
            raise Fault("it rejected a damaged request, or was reset")

    def _packets(self, data: bytes) -> list[Packet | None]:
        self._received += data.replace(bytes([protocol.CREDIT]), b"")
        if protocol.END not in data:
            return []
        *whole, self._received = self._received.split(bytes([protocol.END]))
        return [Packet.decode(bytes(wire)) for wire in whole]

    def _await_reply(self, control: Packet) -> bytes:
        """Skips whatever was still on its way from before the reset."""
        deadline = self._pipe.now() + self._patience
        heard = overdue = False
        while not overdue:
            overdue = self._pipe.now() > deadline
            data = self._pipe.read()
            heard |= bool(data)
            for reply in filter(None, self._packets(data)):
                # The status of another design may have another length.
                ours = reply.payload.hex().startswith(self._info.design)
                size = len(reply.payload)
                fits = size == self._info.status_bytes if ours else size >= protocol.STATUS_BYTES
                if control.kind == Kind.CAPTURE:
                    fits = size >= self._info.status_bytes
                if fits and (reply.kind, reply.number) == (control.kind, control.number):
                    return reply.payload
        if self._info.host == "spi":
            raise Fault(
                "it gives no valid reply over SPI; check the wiring, and that this design's "
                "bitstream is loaded, or try a slower clock, as in /dev/spidev0.0@4"
            )
        if heard:
            raise Fault(
                "it sends bytes, but no valid reply; it may run another bitstream, or the port "
                f"may not manage {self._info.baud} baud"
            )
        raise Fault("it is silent; check the port, and that this design's bitstream is loaded")
