"""The answer gateware alone, against `core.certainty`."""

import numpy as np
import pytest
from amaranth.sim import Simulator

from nearfab.core.certainty import Certainty, structure
from nearfab.core.ports import CorePorts, ProgramPorts
from nearfab.shell.answer.answer import Answer
from nearfab.shell.answer.table import AnswerSpec, Meaning
from tests.hardware.frames import mixed_frames

PROGRAM = ProgramPorts(
    word_bytes=4,
    resident_words=4,
    in_spram=False,
    streamed_from="flash",
    cycles_per_word=8,
    prefetch_words=8,
)
NAMES = ["cat", "\u05d7\u05ea\u05d5\u05dc", "a\r\n\x1b[2J", "d"]
LINES = ["cat", "\u05d7\u05ea\u05d5\u05dc", "a   [2J", "d"]


def ports(classes=4, logit_bytes=1, program=None):
    return CorePorts(
        shape=(4, 6, 1),
        classes=classes,
        logit_bytes=logit_bytes,
        logit_exponent=-2,
        program=program,
    )


def answers_of(spec, frames, integers):
    """The class, whether it is sure, and the line, for each frame."""
    unit, found = Answer(spec), []

    async def feed(ctx, stream, values):
        ctx.set(stream.valid, 1)
        for value in values:
            ctx.set(stream.payload, int(value))
            await ctx.tick()
        ctx.set(stream.valid, 0)

    async def offer(ctx, logits, is_whole):
        for at, logit in enumerate(logits):
            ctx.set(unit.logits.payload, int(logit))
            ctx.set(unit.last_logit, is_whole and at == len(logits) - 1)
            ctx.set(unit.logits.valid, 1)
            await ctx.tick().until(unit.logits.ready)
            assert not ctx.get(unit.valid)
        ctx.set(unit.logits.valid, 0)

    async def pulse(ctx, signal, level):
        ctx.set(signal, level)
        await ctx.tick()
        ctx.set(signal, not level)
        await ctx.tick().repeat(3)

    async def bench(ctx):
        await feed(ctx, unit.table, spec.table * spec.loads_table)
        ctx.set(unit.running, 1)
        ctx.set(unit.seeing, 1)
        ctx.set(unit.text.ready, 1)
        await ctx.tick().repeat(3)
        for number, (frame, logits) in enumerate(zip(frames, integers, strict=True)):
            if number % 4 == 1:  # A broken frame leaves nothing behind.
                await feed(ctx, unit.pixel, [0, 255] * 5)
                await pulse(ctx, unit.abandoned, 1)
            if number % 4 == 2:  # Nor does one that a host cut short.
                await offer(ctx, [2 ** (spec.logit_bits - 1) - 1], is_whole=False)
                await pulse(ctx, unit.running, 0)
            await feed(ctx, unit.pixel, frame.ravel())
            await offer(ctx, logits, is_whole=True)
            line = b""
            while not line.endswith(b"\n"):
                line += bytes(await ctx.tick().sample(unit.text.payload).until(unit.text.valid))
            assert ctx.get(unit.valid) and ctx.get(unit.count) == (number + 1) % 16
            found.append((ctx.get(unit.label), ctx.get(unit.sure), line.decode()))
            if number % 4 == 0:
                await pulse(ctx, unit.seeing, 0)
                assert not (ctx.get(unit.valid) or ctx.get(unit.sure))

    simulator = Simulator(unit)
    simulator.add_clock(1e-6)
    simulator.add_testbench(bench)
    simulator.run()
    return found


@pytest.mark.parametrize(("logit_bytes", "program"), [(1, None), (3, PROGRAM)])
def test_pins_and_text_follow_the_rule_to_the_last_step(logit_bytes, program):
    frames, top = mixed_frames(30, (4, 6, 1)), 2 ** (8 * logit_bytes - 1)
    _, low, *_, high, _ = np.unique(structure(frames[6:])).tolist()
    integers = np.random.default_rng(1).integers(-6, 3, (30, 4))
    integers[:6] = [
        [-2, -4, -9, -9],
        [-9, -2, -3, -9],
        [-9, -9, -3, -5],
        [1, 5, 5, 0],
        [-top] * 4,
        [-top, -top, -top, top - 1],
    ]
    frames[:6] = frames[6:][structure(frames[6:]) == low][0]
    # Each limit is met exactly by one frame, and missed by one step or by the next frame.
    edges = np.argsort(structure(frames))[[0, -2, -1]]
    integers[edges] = [9, 0, 0, 0]
    blank = structure(frames) == 0
    integers[blank] = [9, 0, 0, 0]
    rule = Certainty(
        least_margin=0.3,
        least_logit=-0.7,
        least_structure=low,
        most_structure=high,
        refused_structure=0,
    )
    spec = AnswerSpec.of(ports(4, logit_bytes, program), Meaning(rule, NAMES), 2)
    classes, _, sure = rule.answers(frames, integers / 4)
    assert sure[:6].tolist() == [True, False, False, False, False, True]
    assert blank.any() and low < 0 and not sure[blank].any()
    assert sure[edges].tolist() == [False, True, False]
    assert answers_of(spec, frames, integers) == [
        (label, is_sure, (LINES[label] if is_sure else "not sure") + "\r\n")
        for label, is_sure in zip(classes, sure, strict=True)
    ]


def test_a_loaded_table_leaves_the_gateware_the_same_for_another_model():
    other = Meaning(Certainty(least_margin=3), ["x", "y", "z"])
    for program, same in ((PROGRAM, True), (None, False)):
        first = AnswerSpec.of(ports(4, 2, program), Meaning(names=NAMES), 2)
        assert (AnswerSpec.of(ports(3, 2, program), other, 2).built_in == first.built_in) == same


@pytest.mark.parametrize(
    ("names", "last", "size"),
    [
        ([f"{n:02} is a long name\u00e9\u00e9" for n in range(25)], "24 is a long name", 512),
        ([f"a long name that ends in {n}" for n in range(25)], "24", 512),
        ([f"name{n}" for n in range(300)], "299", 2048),
    ],
)
def test_names_that_do_not_fit_are_cut_or_become_numbers(names, last, size):
    spec = AnswerSpec.of(ports(len(names)), Meaning(names=names), 9)
    lines = spec.table[spec.word_bits :].rstrip(b"\0").decode().splitlines()
    assert (len(lines), lines[-1], len(spec.table)) == (len(names) + 1, last, size)
