"""What a host calls to use a board, real or simulated.

Deployment bundles carry this module, so it needs nothing but NumPy and pyserial.
"""

import contextlib
import logging
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from nearfab.board import protocol
from nearfab.board.pipes import Pipe, SerialPipe, is_spi, open_spi
from nearfab.board.protocol import CameraStatus, DeviceInfo, Kind, Packet, Sensor, Weights
from nearfab.board.session import Fault, Session
from nearfab.core.errors import BadInput, NearfabError

log = logging.getLogger(__name__)
T = TypeVar("T")

_SILENCES_PER_TIMEOUT = 8
# A flash that is full of weights takes under 10 s at the slowest clock.
_LOADING_SECONDS = 20
# A sensor's set-up, and the wait for a whole frame. A simulated one needs the timeouts besides.
_CAMERA_SECONDS = 2
_CAMERA_TIMEOUTS = 5
_BROKEN_FIELDS_IN_A_ROW = 3
_REWRITE = "Write this design's weights.bin to the flash, as `nearfab flash` does."
_CHECK_CAMERA = "Check its power, and its wiring against wiring.json."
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
    `slowdown` is how many times slower the pipe is than the design allows.
    """

    def __init__(
        self, pipe: Pipe, info: DeviceInfo, timeout: float = 4, slowdown: float = 1
    ) -> None:
        self.pipe, self.info, self.timeout, self._slowdown = pipe, info, timeout, slowdown
        self._fields = info.camera_fields or 1
        self.faults: list[str] = []
        """What it has recovered from, oldest first."""
        self._tag = secrets.randbelow(protocol.NUMBERS)
        self._session: Session | None = None
        self._loading_seen = pipe.now()
        try:
            self._session = self._retrying(self._identify, self._patience())
        except BaseException:
            pipe.close()
            raise

    @classmethod
    def open(cls, port: str, device_file: Path | str, timeout: float = 4) -> Self:
        """`device_file` is the device.json beside the bitstream.

        For an SPI design, `port` is like /dev/spidev0.0, or /dev/spidev0.0@8 for a clock of 8 MHz.
        Any other is a serial port that relays to it, as that of `nearfab simulate` does.
        """
        info = DeviceInfo.load(Path(device_file))
        if is_spi(port):
            if info.host != "spi":
                raise BadInput("This design has no SPI port. Build it with --set device.host=spi.")
            pipe, hz = open_spi(port, info.spi_hz)
            return cls(pipe, info, timeout, info.spi_hz / hz)
        longest = timeout + transit_seconds(info)
        return cls(SerialPipe(port, info.baud, longest), info, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """A design with a camera goes back to answering by itself."""
        if self.info.camera:
            self._session = None
            with contextlib.suppress(OSError):
                self.pipe.write(protocol.RESTART)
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
                with _port_errors():
                    exchange(len(samples))
            except Fault as fault:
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
        request = Packet(Kind.BURST, frames)
        return self._retrying(lambda: self._start_loaded(request, patience), patience).status.cycles

    def camera_status(self) -> CameraStatus:
        """The latest answer, and how the camera is doing. It lets the camera have the core."""
        if not self.info.camera:
            raise BadInput("This design has no camera. Build it with --set device.camera=NAME.")
        self._session = None
        return self._retrying(self._identify, self._patience()).status.camera

    def camera_answer(self) -> CameraStatus:
        """Waits for the next answer to one of the camera's frames."""
        deadline = self.pipe.now() + self._camera_patience()
        before = self._running_camera().count
        while self.pipe.now() < deadline:
            status = self._running_camera()
            if before is None:
                before = status.count
            elif status.count not in (None, before):
                return status
        raise DeviceError(f"The camera gives no whole frame. {_CHECK_CAMERA}")

    def frame(self) -> NDArray[np.uint8]:
        """A picture from the camera as the network would get it, by row, column and channel.

        Where the link is slower than the sensor, its rows come from several frames in turn.
        """
        self._running_camera()
        picture, phase, failures = np.zeros(self.info.shape, np.uint8), 0, 0
        while phase < self._fields:
            rows, samples = picture[phase :: self._fields], self._field(phase)
            if len(samples) == rows.size:
                rows[:] = np.frombuffer(samples, np.uint8).reshape(rows.shape)
                phase, failures = phase + 1, 0
            elif (failures := failures + 1) == _BROKEN_FIELDS_IN_A_ROW:
                if self._fields == protocol.MOST_FIELDS:
                    self._fields = self.info.camera_fields or 1
                    raise DeviceError(
                        f"The camera's frames do not arrive whole. {_CHECK_CAMERA} If that is "
                        "right, the link is too slow for them."
                    )
                # The link may be slower than its rate says, so ask for fewer rows at a time.
                self._fields, phase, failures = 2 * self._fields, 0, 0
        return picture

    def _field(self, phase: int) -> bytes:
        """Empty if the frame was broken."""
        request = Packet(Kind.CAPTURE, (self._fields - 1) * protocol.MOST_FIELDS + phase)
        patience = self._camera_patience()

        def capture() -> bytes:
            try:
                session = self._start_loaded(request, patience)
            except Fault:
                self._running_camera()
                raise
            return session.samples if session.status.camera.whole else b""

        return self._retrying(capture, patience)

    def _running_camera(self) -> CameraStatus:
        deadline = self.pipe.now() + self._camera_patience()
        while (status := self.camera_status()).sensor != Sensor.RUNNING:
            if status.sensor == Sensor.MISSING or self.pipe.now() > deadline:
                raise DeviceError(f"The {self.info.camera} does not answer. {_CHECK_CAMERA}")
        return status

    def _camera_patience(self) -> float:
        return _CAMERA_SECONDS + _CAMERA_TIMEOUTS * self.timeout + self._patience()

    def _start(self, control: Packet, patience: float) -> Session | None:
        """None while the board is loading its weights."""
        self._session, info = None, self.info
        session = Session(self.pipe, info, patience, control)
        status = session.status
        if status.design != info.design:
            raise WrongDesign(
                f"The board runs design {status.design}, not {info.design}. Load this design's "
                "bitstream."
            )
        if info.weights:
            if status.weights_state == Weights.LOADING:
                return None
            _check_weights(info, status.weights, status.weights_state)
        return session

    def _start_loaded(self, control: Packet, patience: float) -> Session:
        if session := self._start(control, patience):
            return session
        self._identify()
        raise Fault("it was reset")

    def _identify(self) -> Session:
        deadline = self.pipe.now() + _LOADING_SECONDS
        while self.pipe.now() < deadline:
            # A new tag tells this reply from a late one to an earlier request.
            self._tag = (self._tag + 1) % protocol.NUMBERS
            if session := self._start(Packet(Kind.IDENTIFY, self._tag), self._patience()):
                return session
            self._loading_seen = self.pipe.now()
        raise BadWeights(_WEIGHTS_FAULTS[Weights.LOADING])

    def _patience(self, frames: int = 1) -> float:
        """How long to wait for one reply."""
        return self.timeout / _SILENCES_PER_TIMEOUT + transit_seconds(
            self.info, frames, self._slowdown
        )

    def _retrying(self, attempt: Callable[[], T], patience: float, fault: Fault | None = None) -> T:
        # One wait may have come before this, and a last attempt may wait twice.
        start, allowed = self.pipe.now(), (_SILENCES_PER_TIMEOUT - 3) * patience
        while True:
            if fault:
                self.faults.append(str(fault))
                log.debug("Resetting the link: %s.", fault)
            try:
                with _port_errors():
                    return attempt()
            except Fault as error:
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


def transit_seconds(info: DeviceInfo, frames: int = 1, slowdown: float = 1) -> float:
    """For a full window to drain, and then an image and its reply with every byte escaped."""
    wire_bytes = info.window_bytes + 2 * (info.image_bytes + info.classes * info.logit_bytes)
    core_seconds = (frames + 1) * info.latency_cycles / (info.clock_mhz * 1e6)
    return wire_bytes * slowdown / info.bytes_per_second + core_seconds


@contextlib.contextmanager
def _port_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DeviceError(f"Lost the board's port: {error}") from None


def _check_weights(info: DeviceInfo, identity: str, state: int) -> None:
    if state != Weights.READY:
        raise BadWeights(_WEIGHTS_FAULTS.get(state, f"The weights are in unknown state {state}."))
    if identity != info.weights:
        raise BadWeights(
            f"The board has the weights of another model: {identity}, not {info.weights}. "
            + _REWRITE
        )
