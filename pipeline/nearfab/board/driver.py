"""The host's side of the serial link, for real and simulated boards alike.

Deployment bundles carry this module, so it needs nothing but NumPy and pyserial.
"""

import contextlib
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

import numpy as np
import serial
from numpy.typing import NDArray

from nearfab.board import protocol
from nearfab.board.protocol import DeviceInfo, Kind, Packet, Weights
from nearfab.core.errors import BadInput, NearfabError

log = logging.getLogger(__name__)
T = TypeVar("T")

_SILENCES_PER_TIMEOUT = 8
_MAX_IN_FLIGHT = protocol.NUMBERS - 1
# Unread replies wait in the bridge and in the operating system, which hold about this much.
_REPLY_BYTES_IN_FLIGHT = 4096
# A flash that is full of weights takes under 10 s at the slowest clock.
_LOADING_SECONDS = 20
_REWRITE = "Write this design's weights.bin to the flash, as `nearfab flash` does."
_WEIGHTS_FAULTS: dict[int, str] = {
    Weights.LOADING: f"The board is still loading its weights after {_LOADING_SECONDS} s: its "
    "flash does not answer. Switch it off and on.",
    Weights.MISSING: f"The weights are missing from the board's flash. {_REWRITE}",
    Weights.FOREIGN: f"The weights in the board's flash are for another engine. {_REWRITE}",
    Weights.DAMAGED: f"The weights in the board's flash are damaged. {_REWRITE}",
    Weights.BAD_COPY: "The weights in the flash are whole, but their copy in the SDRAM is damaged. "
    "Check the board file's [sdram], and try a lower device.max_clock_mhz.",
}


class DeviceError(NearfabError):
    """The board gave no trustworthy answer in time. The message names the last fault."""


class WrongDesign(DeviceError):
    """The board answers, but it runs another bitstream."""


class BadWeights(DeviceError):
    """The board runs this bitstream, but its weights are missing, damaged or another model's."""


class _Fault(Exception):
    """Something that a reset of the link may cure."""


class Pipe(Protocol):
    """Bytes to and from a board."""

    def write(self, data: bytes) -> None: ...

    def read(self) -> bytes:
        """Whatever has arrived, after a brief wait at most."""

    def now(self) -> float:
        """Seconds, on the clock that the board lives by."""

    def close(self) -> None: ...


class SerialPipe:
    def __init__(self, port: str, baud: int, write_timeout: float) -> None:
        try:
            self._port = serial.Serial(
                None, baud, timeout=0.02, write_timeout=write_timeout, exclusive=True
            )
            # Some boards wire these two to the FPGA, or to the reset of a chip beside it.
            self._port.dtr = self._port.rts = False
            self._port.port = port
            self._port.open()
        except (OSError, ValueError) as error:
            raise BadInput(f"Cannot open {port} at {baud} baud: {error}") from None
        # FTDI bridges otherwise sit on a short reply for 16 ms. Only Linux has this call.
        with contextlib.suppress(ValueError, AttributeError, NotImplementedError):
            self._port.set_low_latency_mode(True)

    def write(self, data: bytes) -> None:
        with self._errors():
            self._port.write(data)

    def read(self) -> bytes:
        with self._errors():
            return self._port.read(max(1, self._port.in_waiting))

    def now(self) -> float:
        return time.monotonic()

    def close(self) -> None:
        self._port.close()

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DeviceError(f"Lost {self._port.port}: {error}") from None


@dataclass(frozen=True)
class Counters:
    """Measured on the device, with pixels offered and logits taken in every cycle."""

    latency_cycles: int
    interval_cycles: int


class Device:
    """A board that runs the design in `info`, with its weights; any other is refused.

    It waits for a board that is still loading its weights.
    After a fault it resets the link and repeats what is unanswered. It raises DeviceError when
    there has been no answer for `timeout` seconds, beyond the time that the data itself needs.
    """

    def __init__(self, pipe: Pipe, info: DeviceInfo, timeout: float = 4) -> None:
        self.pipe, self.info, self.timeout = pipe, info, timeout
        self.faults: list[str] = []
        """What it has recovered from, oldest first."""
        self._tag = secrets.randbelow(protocol.NUMBERS)
        self._session: _Session | None = None
        self._loading_seen = pipe.now()
        try:
            self._session = self._retrying(self._identify, self._patience())
        except BaseException:
            pipe.close()
            raise

    @classmethod
    def open(cls, port: str, device_file: Path | str, timeout: float = 4) -> Self:
        """`device_file` is the device.json beside the bitstream."""
        info = DeviceInfo.load(Path(device_file))
        longest = timeout + transit_seconds(info)
        return cls(SerialPipe(port, info.baud, longest), info, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.pipe.close()

    def logits(
        self, images: NDArray[Any], advance: Callable[[], object] = lambda: None
    ) -> NDArray[np.float64]:
        """The real-valued logits of raw images, indexed by image, row, column and channel."""
        samples = self._samples(images)
        replies: list[bytes] = []

        def exchange(count: int) -> None:
            # Until the exchange ends well, the link is in no known state: Ctrl-C may come.
            session, self._session = self._session or self._identify(), None
            for reply in session.classify(samples[len(replies) :][:count]):
                replies.append(reply)
                advance()
            self._session = session

        while len(replies) < len(samples):
            try:
                exchange(len(samples))
            except _Fault as fault:
                # One image alone makes progress where a fault in the next would undo it.
                self._retrying(lambda: exchange(1), self._patience(), fault)
        return self._values(b"".join(replies))

    def counters(self, frames: int = 8) -> Counters:
        """The interval is the mean of `frames` frames, after as many have filled the buffers."""
        interval = (self.burst(2 * frames) - self.burst(frames)) / frames
        return Counters(self.burst(1), round(interval))

    def burst(self, frames: int) -> int:
        """Cycles from the first pixel to the last logit, for blank frames fed back to back."""
        if not 0 < frames < protocol.NUMBERS:
            raise BadInput(f"A burst has 1 to {protocol.NUMBERS - 1} frames, not {frames}.")
        patience = self._patience(frames)

        def measure() -> int:
            self._session = None
            session = _Session(self.pipe, self.info, patience, Packet(Kind.BURST, frames))
            if session.is_loading:
                self._identify()
                raise _Fault("it was reset")
            return session.cycles

        return self._retrying(measure, patience)

    def _identify(self) -> "_Session":
        deadline = self.pipe.now() + _LOADING_SECONDS
        while self.pipe.now() < deadline:
            # A new tag tells this reply from a late one to an earlier request.
            self._tag = (self._tag + 1) % protocol.NUMBERS
            request = Packet(Kind.IDENTIFY, self._tag)
            session = _Session(self.pipe, self.info, self._patience(), request)
            if not session.is_loading:
                return session
            self._loading_seen = self.pipe.now()
        raise BadWeights(_WEIGHTS_FAULTS[Weights.LOADING])

    def _patience(self, frames: int = 1) -> float:
        """How long to wait for one reply."""
        return self.timeout / _SILENCES_PER_TIMEOUT + transit_seconds(self.info, frames)

    def _retrying(
        self, attempt: Callable[[], T], patience: float, fault: _Fault | None = None
    ) -> T:
        # One wait may have come before this, and a last attempt may wait twice.
        start, allowed = self.pipe.now(), (_SILENCES_PER_TIMEOUT - 3) * patience
        while True:
            if fault:
                self.faults.append(str(fault))
                log.debug("Resetting the link: %s.", fault)
            try:
                return attempt()
            except _Fault as error:
                fault = error
                if self.pipe.now() > max(start, self._loading_seen) + allowed:
                    raise DeviceError(f"The board is not working: {fault}.") from None

    def _samples(self, images: NDArray[Any]) -> NDArray[Any]:
        images, shape = np.asarray(images), self.info.shape
        if shape[2] == 1 and images.shape[1:] == shape[:2]:
            images = images[..., None]
        if images.shape[1:] != shape:
            raise BadInput(f"The board takes a batch of {shape} images, not {images.shape}.")
        with np.errstate(invalid="ignore"):
            samples = images.astype(f"<u{self.info.sample_bytes}", copy=False)
        if samples is not images and not np.array_equal(samples, images):
            largest = np.iinfo(samples.dtype).max
            raise BadInput(f"The board takes raw pixels: whole numbers from 0 to {largest}.")
        return samples

    def _values(self, replies: bytes) -> NDArray[np.float64]:
        info = self.info
        digits = np.frombuffer(replies, np.uint8).reshape(-1, info.classes, info.logit_bytes)
        words = np.zeros((*digits.shape[:2], 8), np.uint8)
        words[..., -info.logit_bytes :] = digits
        integers = words.view("<i8")[..., 0] >> 64 - 8 * info.logit_bytes
        return np.ldexp(integers.astype(np.float64), info.logit_exponent)


def transit_seconds(info: DeviceInfo, frames: int = 1) -> float:
    """For a full window to drain, and then an image and its reply with every byte escaped."""
    wire_bytes = info.window_bytes + 2 * (info.image_bytes + info.classes * info.logit_bytes)
    core_seconds = (frames + 1) * info.latency_cycles / (info.clock_mhz * 1e6)
    return wire_bytes * protocol.BITS_PER_BYTE / info.baud + core_seconds


def _check_weights(info: DeviceInfo, identity: str, state: int) -> None:
    if state != Weights.READY:
        raise BadWeights(_WEIGHTS_FAULTS.get(state, f"The weights are in unknown state {state}."))
    if identity != info.weights:
        raise BadWeights(
            f"The board has the weights of another model: {identity}, not {info.weights}. "
            + _REWRITE
        )


class _Session:
    """The link from one reset until its first fault."""

    def __init__(self, pipe: Pipe, info: DeviceInfo, patience: float, control: Packet) -> None:
        self._pipe, self._info, self._patience = pipe, info, patience
        self._received = bytearray()
        self._number = control.number
        request = control.encode()
        pipe.write(protocol.RESTART + request)
        status = self._await_status(control)
        design = status[: protocol.DESIGN_BYTES].hex()
        if design != info.design:
            raise WrongDesign(
                f"The board runs design {design}, not {info.design}. Load this design's bitstream."
            )
        cycles = status[protocol.DESIGN_BYTES : protocol.STATUS_BYTES]
        self.cycles = int.from_bytes(cycles, "little")
        self.is_loading = bool(info.weights) and status[-1] == Weights.LOADING
        if info.weights and not self.is_loading:
            _check_weights(info, status[protocol.STATUS_BYTES : -1].hex(), status[-1])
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
                    raise _Fault("a reply came out of sequence")
                if len(reply.payload) != reply_bytes:
                    raise _Fault("a reply had the wrong length")
                self._number = (self._number + 1) % protocol.NUMBERS
                self._taken = max(self._taken, ends.popleft())
                yield reply.payload
                overdue, deadline = False, self._pipe.now() + self._patience
            if overdue:
                raise _Fault("it stopped answering")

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
            raise _Fault("it sent more credits than it had bytes")
        self._taken = max(self._taken, self._credited)
        for packet in self._packets(data):
            if packet is None:
                raise _Fault("a reply failed its CRC")
            yield packet
        if rejected:
            raise _Fault("it rejected a damaged request, or was reset")

    def _packets(self, data: bytes) -> list[Packet | None]:
        self._received += data.replace(bytes([protocol.CREDIT]), b"")
        if protocol.END not in data:
            return []
        *whole, self._received = self._received.split(bytes([protocol.END]))
        return [Packet.decode(bytes(wire)) for wire in whole]

    def _await_status(self, control: Packet) -> bytes:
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
                if fits and (reply.kind, reply.number) == (control.kind, control.number):
                    return reply.payload
        if heard:
            raise _Fault(
                "it sends bytes, but no valid reply; it may run another bitstream, or the port "
                f"may not manage {self._info.baud} baud"
            )
        raise _Fault("it is silent; check the port, and that this design's bitstream is loaded")
