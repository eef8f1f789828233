"""Puts replies together, and merges them with the single-byte signals."""

from amaranth import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from nearfab.board import protocol
from nearfab.shell.link import wire


class Replies(wiring.Component):
    """Sends the logits of each frame, or the design's hash and `cycles` while `wants_status`.

    With `has_store`, the status goes on with the weights' `identity` and their `state`. With
    `has_camera`, it ends with `camera`, and in answer to a CAPTURE the `samples` come before it.

    A frame's CRC is held back until `confirmed`, which says that its request was valid. Holding
    back the logits would deadlock a core that answers before it has taken its last pixel.
    """

    def __init__(self, logit_bytes: int, design: bytes, has_store: bool, has_camera: bool) -> None:
        self._design, self._has_store, self._has_camera = design, has_store, has_camera
        super().__init__(
            {
                "logits": In(stream.Signature(8 * logit_bytes)),
                "last_logit": In(1),
                "header": In(wire.HEADER),
                "cycles": In(8 * protocol.TIMER_BYTES),
                "identity": In(8 * protocol.IDENTITY_BYTES),
                "state": In(protocol.Weights),
                "camera": In(8 * (protocol.CAMERA_STATUS_BYTES - protocol.CAMERA_STATUS_START)),
                "samples": In(stream.Signature(8)),
                "captured": In(1),
                "wants_status": In(1),
                "confirmed": In(1),
                "finished": Out(1),
                "o": Out(stream.Signature(8)),
                "is_end": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        logit_bytes = len(self.logits.payload) // 8
        status_bytes = protocol.STATUS_BYTES + protocol.WEIGHTS_STATUS_BYTES * self._has_store
        if self._has_camera:
            status_bytes = protocol.CAMERA_STATUS_BYTES
        index, crc = Signal(range(status_bytes)), wire.crc_register()
        header, status, logits, check, samples = (Signal() for _ in range(5))

        # The byte is chosen in every cycle, and offered only once it has settled.
        design = Const(int.from_bytes(self._design, "little"), 8 * len(self._design))
        lane = index[: (logit_bytes - 1).bit_length()]
        cycles = self.cycles.word_select(index[:2], 8)
        if self._has_store:
            # The identity changes during loading, and a byte must hold still while it is sent.
            is_known = self.state == protocol.Weights.READY
            cycles = Mux(index[2] & is_known, self.identity.word_select(index[:2], 8), cycles)
        status_byte = Mux(index[3], cycles, design.word_select(index[:3], 8))
        if self._has_camera:
            ending = Cat(self.state, Const(0, 8 - len(Value.cast(self.state))), self.camera)
            status_byte = Mux(index[4], ending.word_select(index[:3], 8), status_byte)
        elif self._has_store:
            status_byte = Mux(index[4], self.state, status_byte)
        chosen = (
            Mux(header, self.header.as_value(), 0)
            | Mux(status, status_byte, 0)
            | Mux(logits, self.logits.payload.word_select(lane, 8), 0)
            | Mux(check, crc[8:], 0)
            | Mux(samples, self.samples.payload, 0)
        )
        # The camera's part of a status may change at any time.
        with m.If(~self.o.valid if self._has_camera else Const(1)):
            m.d.sync += self.o.payload.eq(chosen)

        # The encoder raises `ready` for one cycle, once it is done with the byte.
        sent, available = self.o.ready, Signal()
        m.d.sync += self.o.valid.eq(available & ~sent & ~self.logits.ready & ~self.samples.ready)
        m.d.sync += [self.logits.ready.eq(0), self.finished.eq(0)]
        if self._has_camera:
            m.d.sync += self.samples.ready.eq(samples & sent)
        with m.If(self.is_end):
            m.d.sync += crc.eq(crc.init)
        with m.Elif(sent):
            m.d.sync += crc.eq(wire.crc_after(crc, self.o.payload))

        def send(source: Signal, then: str, when: Value | int = 1) -> None:
            m.d.comb += [source.eq(1), available.eq(when)]
            with m.If(sent):
                m.next = then

        with m.FSM():
            with m.State("idle"), m.If(self.wants_status):
                m.next = "opening"
            # The reset before a status may have cut a reply short, so end that one first.
            with m.State("opening"):
                send(self.is_end, "status header")
            with m.State("status header"):
                send(header, "status")
                if self._has_camera:
                    with m.If(sent & ~self.header.control):
                        m.next = "samples"
            if self._has_camera:
                with m.State("samples"):
                    # The camera takes back its offer if the frame breaks, and the encoder cannot.
                    send(samples, "samples", when=self.samples.valid | self.o.valid)
                    with m.If(self.captured & ~available):
                        m.next = "status"
            with m.State("status"):
                send(status, "status")
                with m.If(sent):
                    m.d.sync += index.eq(index + 1)
                    with m.If(index & status_bytes - 1 == status_bytes - 1):
                        m.d.sync += index.eq(0)
                        m.next = "crc high"
            with m.State("header"):
                send(header, "logits", when=self.logits.valid)
            with m.State("logits"):
                send(logits, "logits", when=self.logits.valid)
                with m.If(sent):
                    m.d.sync += index.eq(index + 1)
                    with m.If(lane == logit_bytes - 1):
                        m.d.sync += [index.eq(0), self.logits.ready.eq(1)]
                        with m.If(self.last_logit):
                            m.next = "crc high"
            # Feeding a CRC its own high byte moves the low byte up.
            with m.State("crc high"):
                send(check, "crc low", when=self.confirmed | self.wants_status)
            with m.State("crc low"):
                send(check, "end")
            with m.State("end"):
                send(self.is_end, "header")
                m.d.sync += self.finished.eq(sent)
        return m


class Encoder(wiring.Component):
    """Escapes reserved bytes. Credits and faults go first, between any two bytes on the wire."""

    def __init__(self, first_reserved: int) -> None:
        self._first_reserved = first_reserved
        super().__init__(
            {
                "i": In(stream.Signature(8)),
                "is_end": In(1),
                "credit": In(stream.Signature(0)),
                "fault": In(stream.Signature(0)),
                "o": Out(stream.Signature(8)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        reserved, code, escaped = Signal(), Signal(2), Signal()
        m.d.comb += self.o.payload.eq(
            Mux(reserved, protocol.END | code, wire.flipped_if(escaped, self.i.payload))
        )

        # The payload is classified a cycle ahead, to keep paths short.
        waiting, clashes, settling = Signal(), Signal(), Signal()
        sent = self.o.valid & self.o.ready
        m.d.sync += [
            waiting.eq(self.i.valid & ~self.i.ready),
            clashes.eq(wire.is_reserved(self.i.payload, self._first_reserved) & ~escaped),
            settling.eq(sent),
        ]
        with m.If(~self.o.valid):
            urgent = self.fault.valid | self.credit.valid
            signal = Mux(self.fault.valid, protocol.RESET, protocol.CREDIT)
            framing = Mux(self.is_end, protocol.END, protocol.ESCAPE)
            m.d.sync += [
                self.o.valid.eq(~settling & (urgent | waiting)),
                reserved.eq(urgent | self.is_end | clashes),
                code.eq(Mux(urgent, signal, framing)),
            ]
        with m.Elif(self.o.ready):
            m.d.sync += self.o.valid.eq(0)

        def has_sent(byte: int) -> Value:
            return sent & reserved & (code == byte ^ protocol.END)

        m.d.sync += [
            self.i.ready.eq(sent & ~reserved | has_sent(protocol.END)),
            self.credit.ready.eq(has_sent(protocol.CREDIT)),
            self.fault.ready.eq(has_sent(protocol.RESET)),
            escaped.eq(has_sent(protocol.ESCAPE) | escaped & ~self.i.ready),
        ]
        return m
