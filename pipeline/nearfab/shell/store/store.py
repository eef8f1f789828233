"""The whole store, from the registers of the memories' pins to the core's two program streams."""

from dataclasses import dataclass

from amaranth import Cat, ClockDomain, Module, Mux, ResetInserter, Signal, Value
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from nearfab.accelerator.parts.ram import CyclicStream
from nearfab.board.protocol import IDENTITY_BYTES, Weights
from nearfab.core.board import Board, MemoryName, Sdram
from nearfab.core.errors import BadInput
from nearfab.core.ports import ProgramPorts
from nearfab.shell.store import flash, image, sdram
from nearfab.shell.store.loader import Loader
from nearfab.shell.store.prefetch import Prefetch
from nearfab.toolchain.families import family_of
from nearfab.toolchain.families.base import MemoryCells
from nearfab.toolchain.families.fabric import Fabric


@dataclass(frozen=True)
class StoreSpec:
    program: ProgramPorts
    fabric: Fabric
    flash_offset: int
    flash_bytes: int
    cells: MemoryCells
    sdram: Sdram | None
    table_bytes: int = 0
    """The size of the answers' table, in a design with a camera."""

    @classmethod
    def of(cls, board: Board, program: ProgramPorts, table_bytes: int = 0) -> "StoreSpec":
        family, from_sdram = family_of(board), program.streamed_from == "sdram"
        if not (board.flash and board.chip.flash) or (from_sdram and not board.sdram):
            memory = program.streamed_from if board.flash else "flash"
            raise BadInput(f"The design needs a [{memory}] table, and {board.name} has none.")
        cells = family.memory_cells
        if not cells or (from_sdram and not cells.drives_sdram):
            kind = "SDRAM" if cells else "flash"
            raise BadInput(
                f"nearfab has no {kind} controller for {board.chip.family}. Take that memory "
                f"out of the board file of {board.name}."
            )
        return cls(
            program,
            family.fabric,
            board.flash.weights_offset,
            board.chip.flash.bytes,
            cells,
            board.sdram if from_sdram else None,
            table_bytes,
        )

    @property
    def memories(self) -> tuple[MemoryName, ...]:
        return ("flash", "sdram") if self.sdram else ("flash",)

    @property
    def clocks_mhz(self) -> tuple[float, float]:
        """The slowest and the fastest clock that its timing holds at."""
        if self.sdram:
            return sdram.SLOWEST_MHZ, min(sdram.FASTEST_MHZ, self.cells.fastest_flash_mhz)
        return 0, self.cells.fastest_flash_mhz


class Store(wiring.Component):
    """`rst` comes with power-on alone. `core_rst` only takes both streams back to their start.

    It must last four cycles. `engine` is the start of the design's hash. Ports named core_* go to
    the core. No path runs straight from an input to an output.
    """

    def __init__(self, spec: StoreSpec) -> None:
        self._spec = spec
        members = {
            "clk": In(1),
            "rst": In(1),
            "core_rst": In(1),
            "engine": In(8 * image.UNIT_BYTES),
            "verdict": Out(Weights),
            "identity": Out(8 * IDENTITY_BYTES),
        }
        if spec.table_bytes:
            members |= {"table_data": Out(8), "table_valid": Out(1)}
        for part in ("resident", "streamed"):
            members[f"core_{part}_tdata"] = Out(8 * spec.program.word_bytes)
            members[f"core_{part}_tvalid"] = Out(1)
            members[f"core_{part}_tready"] = In(1)
        self._pins = {"flash": flash.PINS} | (
            {"sdram": sdram.pins(spec.sdram)} if spec.sdram else {}
        )
        for memory, signature in self._pins.items():
            members |= {f"{memory}_{name}": member for name, member in signature.members.items()}
        super().__init__(members)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        spec, program = self._spec, self._spec.program
        m.domains.sync = domain = ClockDomain(local=True)
        m.d.comb += [domain.clk.eq(self.clk), domain.rst.eq(self.rst)]

        reader = flash.FlashReader(spec.flash_offset, spec.cells.cycles_per_flash_clock)
        loader = Loader(program.word_bytes, spec.flash_bytes, not spec.sdram, spec.table_bytes)
        m.submodules.flash, m.submodules.loader = reader, loader
        self._connect_pins(m, "flash", reader.pins)
        wiring.connect(m, reader.o, loader.i)
        restart = Signal(init=1)
        m.d.sync += restart.eq(self.core_rst | (self.verdict != Weights.READY))
        m.d.comb += [
            reader.rewind.eq(loader.rewind),
            reader.again.eq(loader.state != Weights.LOADING),
            loader.restart.eq(restart),
            loader.engine.eq(self.engine),
            self.identity.eq(loader.identity),
        ]
        if spec.table_bytes:
            m.d.comb += self.table_data.eq(loader.table.payload)
            m.d.comb += self.table_valid.eq(loader.table.valid)

        width = 8 * program.word_bytes
        sources = {}
        if program.resident_words:
            resident = CyclicStream(spec.fabric, width, program.resident_words, program.in_spram)
            m.submodules.resident = resident
            m.d.comb += [
                resident.load.payload.eq(loader.word),
                resident.load.valid.eq(loader.resident),
                resident.restart.eq(restart),
            ]
            sources["resident"] = resident.o

        # The flash stops before its next word is whole. The SDRAM may bring five more.
        slack = 8 if spec.sdram else 2
        prefetch = Prefetch(width, program.prefetch_words, slack, spec.fabric.rom_latency)
        m.submodules.prefetch = ResetInserter(restart)(prefetch)
        if spec.sdram:
            self._through_sdram(m, spec.sdram, reader, loader, prefetch, restart)
        else:
            m.d.comb += [
                prefetch.i.payload.eq(loader.word),
                prefetch.i.valid.eq(loader.streamed),
                reader.more.eq(prefetch.room | restart),
                self.verdict.eq(loader.state),
            ]

        for part, source in (sources | {"streamed": prefetch.o}).items():
            m.d.comb += [
                getattr(self, f"core_{part}_tdata").eq(source.payload),
                getattr(self, f"core_{part}_tvalid").eq(source.valid),
                source.ready.eq(getattr(self, f"core_{part}_tready")),
            ]
        return m

    def _through_sdram(
        self,
        m: Module,
        part: Sdram,
        reader: flash.FlashReader,
        loader: Loader,
        prefetch: Prefetch,
        restart: Value,
    ) -> None:
        """Copies the streamed part, and reads the copy back once before the core may have it."""
        m.submodules.sdram = ram = sdram.SdramController(part)
        self._connect_pins(m, "sdram", ram.pins)
        m.d.comb += reader.more.eq(ram.awake)

        # Units come 32 cycles apart, and the longest pause for a refresh is shorter.
        halves, waiting = Signal.like(loader.unit.payload), Signal(2)
        m.d.comb += [ram.i.payload.eq(halves), ram.i.valid.eq(waiting[0])]
        with m.If(loader.unit.valid):
            m.d.sync += [halves.eq(loader.unit.payload), waiting.eq(0b11)]
        with m.Elif(ram.i.ready):
            m.d.sync += [halves.eq(halves[sdram.BITS :]), waiting.eq(waiting[1:])]

        checking = Signal()
        written = _signature(m, ram.i.payload, ram.i.valid & ram.i.ready)
        read = _signature(m, ram.o.payload, ram.o.valid & checking)
        m.d.sync += ram.restart.eq(0)
        with m.FSM():
            with m.State("copying"), m.If(loader.state != Weights.LOADING):
                m.d.sync += ram.restart.eq(1)
                with m.If((loader.state == Weights.READY) & ~ram.empty):
                    m.next = "checking"
                with m.Else():
                    m.d.sync += self.verdict.eq(loader.state)
                    m.next = "serving"
            with m.State("checking"):
                m.d.comb += [checking.eq(1), ram.more.eq(1)]
                with m.If(ram.o.valid & ram.last):
                    m.next = "verdict"
            with m.State("verdict"):
                m.d.sync += self.verdict.eq(Mux(read == written, Weights.READY, Weights.BAD_COPY))
                m.d.sync += ram.restart.eq(1)
                m.next = "serving"
            with m.State("serving"):
                m.d.sync += ram.restart.eq(restart)
                m.d.comb += ram.more.eq(prefetch.room & ~ram.restart)

        word, count = prefetch.i.payload, Signal(range(len(prefetch.i.payload) // sdram.BITS))
        m.d.sync += prefetch.i.valid.eq(ram.o.valid & count.all())
        with m.If(ram.o.valid):
            m.d.sync += [word.eq(Cat(word[sdram.BITS :], ram.o.payload)), count.eq(count + 1)]
        with m.If(ram.restart):
            m.d.sync += [count.eq(0), prefetch.i.valid.eq(0)]

    def _connect_pins(self, m: Module, memory: str, pins: wiring.PureInterface) -> None:
        for name, member in self._pins[memory].members.items():
            inner, outer = getattr(pins, name), getattr(self, f"{memory}_{name}")
            m.d.comb += outer.eq(inner) if member.flow == Out else inner.eq(outer)


def _signature(m: Module, word: Value, valid: Value) -> Signal:
    """Depends on every bit of the words so far, and on their order."""
    state = Signal(8 * image.UNIT_BYTES)
    with m.If(valid):
        m.d.sync += state.eq(state.shift_left(1) ^ Mux(state[-1], image.CRC_POLYNOMIAL, 0) ^ word)
    return state
