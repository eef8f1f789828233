"""Runs a shared engine's encoded program in NumPy: between the reference and the gateware."""

import numpy as np

from nearfab.accelerator.shared.program import encode
from nearfab.accelerator.shared.spec import Mode, Run


def logits(plan, images):
    """The memory starts as noise, and is not cleared between frames."""
    spec = plan.spec
    memory = np.random.default_rng(0).integers(0, 256, (1 << spec.address_bits, spec.lanes))
    passes = list(_decode(spec, encode(spec, plan.passes, plan.streamed)))
    machine = _Machine(spec, memory)
    found = [machine.frame(passes, image) for image in images]
    return np.ldexp(np.array(found, np.float64), plan.model.logits.exponent)


def _decode(spec, parts):
    size = spec.word_bits // 8
    words = [[part[at : at + size] for at in range(0, len(part), size)][::-1] for part in parts]
    source, rows, lookups = not spec.has_resident, [], {}

    def number():
        return int.from_bytes(words[source].pop(), "little")

    def bits(count):
        data = b"".join(words[source].pop() for _ in range(count))
        return np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little").reshape(count, -1)

    def unpacked(planes, in_word, size):
        return bits(-(-planes // in_word))[:, : in_word * size].reshape(-1, size)[:planes]

    while words[source]:
        header = spec.header.from_bits(number())
        source, count, planes = header.streamed, header.count + 2, header.planes + 2
        if header.kind == Run.LOOKUP:
            lookups |= {header.tap.address + at: number() for at in range(count)}
            continue
        if header.kind == Run.TABLE:
            parts = range(spec.table_parts)
            table = [
                sum(number() << at * spec.word_bits for at in parts)
                for _ in range(count // len(parts))
            ]
            yield lookups, rows, *_table(spec, table)
            rows, lookups = [], {}
            continue
        worth = np.append(1 << np.arange(planes - 1), -1 << planes - 1)
        for row in range(count):
            weights = np.zeros((spec.units, spec.lanes), np.int64)
            if header.kind == Run.DENSE:
                weights.flat = worth @ unpacked(planes, spec.dense_planes, spec.multipliers)
            elif header.kind == Run.DIAGONAL:
                units = np.arange(spec.units)
                weights[units, units % spec.lanes] = worth @ unpacked(
                    planes, spec.diagonal_planes, spec.units
                )
            last, tap = row == count - 1, header.tap
            rows.append((tap.address + row, weights, last and tap.ends, last and tap.commits))
    assert not any(words)


def _table(spec, words):
    split, size = len(words) - spec.descriptor_words, spec.entry.size
    entries = [
        spec.entry.from_bits(word >> at * size & (1 << size) - 1)
        for word in words[:split]
        for at in range(spec.finishers)
    ]
    joined = sum(word << at * spec.table_bits for at, word in enumerate(words[split:]))
    spare = spec.descriptor_words * spec.table_bits - spec.descriptor.size
    return entries, spec.descriptor.from_bits(joined >> spare)


def _signed(value, bits):
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


class _Machine:
    def __init__(self, spec, memory):
        self.spec, self.memory, self.mask = spec, memory, len(memory) - 1
        self.sums, self.largest, self.gate, self.lookups = 0, None, None, {}

    def frame(self, passes, image):
        self.sent, pixels = [], self.pixels(image)
        for lookups, rows, entries, descriptor in passes:
            self.lookups |= lookups
            assert len(rows) == descriptor.rows + 2 <= self.spec.pass_rows
            self.run(rows, entries, descriptor, pixels)
        assert descriptor.ends_frame
        return self.sent

    def pixels(self, image):
        spec = self.spec
        pitch = spec.image_pitch
        padded = np.pad(image.astype(np.int64), ((0, 0), (0, 0), (0, pitch - image.shape[2])))
        rows = padded.reshape(len(image), -1)
        rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % np.lcm(pitch, spec.lanes))))
        offset = spec.samples.signed << spec.widths.value_bits - 1
        return (rows + offset).reshape(len(image), -1, spec.lanes)

    def run(self, rows, entries, d, pixels):
        spec, base, address = self.spec, 0, d.write_address
        grid = pixels.shape[:2] if d.mode == Mode.RECEIVE else (d.lines + 2, d.columns + 2)
        for line, column in np.ndindex(grid):
            ends_line, written = column == grid[1] - 1, []
            if d.mode == Mode.RECEIVE:
                written = [pixels[line, column]]
            elif d.mode == Mode.SEND:
                pieces = [int(self.memory[row[0], column]) for row in rows]
                logit = sum(piece << at * spec.widths.value_bits for at, piece in enumerate(pieces))
                self.sent.append(_signed(logit, spec.widths.logit_bits))
            else:
                written = self.position(rows, entries, d, base)
            for at, word in enumerate(written):
                assert address & self.mask < spec.map_words
                self.memory[address & self.mask] = word
                last = d.write_line_jump if ends_line else d.write_column_jump
                address += last if at == len(written) - 1 else d.write_word_jump
            base += d.read_line_jump if ends_line else d.read_column_jump

    def position(self, rows, entries, d, base):
        spec, written = self.spec, []
        for tap, stored, ends, commits in rows:
            is_gate = commits and not ends
            word = self.memory[tap + base * (not (is_gate and d.gate_stays)) & self.mask]
            weights = (
                stored if self.gate is None else np.where(spec.gated.T, stored & self.gate, stored)
            )
            counts = spec.falls_short(self.gate is not None).T
            self.gate = word - (1 << spec.widths.value_bits - 1) if is_gate else None
            self.sums += weights @ word
            self.sums -= (spec.widths.in_logic.shortfall(weights) * counts).sum(1)
            if ends:
                pieces = range(spec.widths.pieces if d.wide else 1)
                pairs = list(zip(self.sums.tolist(), entries, strict=True))
                values = np.array([self.finish(*pair, d, at) for at in pieces for pair in pairs])
                self.sums = 0
                self.largest = values if self.largest is None else np.maximum(self.largest, values)
            if commits and ends:
                written = self.largest.reshape(-1, spec.lanes)[: d.last_word + 1]
                self.largest = None
        return written

    def finish(self, total, entry, d, piece):
        widths = self.spec.widths
        total = _signed(total + entry.bias, widths.sum_bits) << widths.guard_bits
        if d.scales_negative if total < 0 else d.scales_positive:
            bits = d.scale_steps + 1
            total = total * int(f"{d.scale:0{bits}b}"[::-1], 2) + (1 << bits - 1) >> bits
        shift = entry.shift + piece * widths.value_bits
        value, rest = divmod(total, 1 << shift)
        value += d.even and (2 * rest, value % 2) > (1 << shift, 0)
        value = value if d.wide else min(max(value, d.low), d.high)
        if d.looks_up:
            place = (entry.lookup << widths.lookup_bits) + value % (1 << widths.lookup_bits)
            address, low = divmod(place * widths.value_bits, self.spec.lookup_word_bits)
            value = self.lookups.get(address, 0x5A5A5A5A) >> low
        return value % (1 << widths.value_bits) ^ d.offset << widths.value_bits - 1
