import random

import pytest
from amaranth.sim import Simulator

from nearfab.board.protocol import Weights
from nearfab.core.ports import CorePorts
from nearfab.shell.store import image
from nearfab.shell.store.loader import Loader


@pytest.mark.parametrize(("damaged", "verdict"), [(0, Weights.READY), (1, Weights.DAMAGED)])
def test_the_answers_table_comes_out_whole_and_is_under_the_checksum(damaged, verdict):
    table, engine = random.Random(0).randbytes(64), bytes(range(8))
    ports = CorePorts(shape=(1, 1, 1), classes=2, logit_bytes=1, logit_exponent=0)
    file = bytearray(image.weights_image(engine, ports, b"resident", b"streamed", table))
    file[-5] ^= damaged
    loader, given = Loader(4, 4096, laps=False, table_bytes=len(table)), bytearray()

    async def bench(ctx):
        ctx.set(loader.engine, int.from_bytes(engine[:4], "little"))
        ctx.set(loader.i.valid, 1)
        for digit in file.hex() + "ff":
            ctx.set(loader.i.payload, int(digit, 16))
            await ctx.tick()
            given.extend([ctx.get(loader.table.payload)] * ctx.get(loader.table.valid))
        assert ctx.get(loader.state) == verdict

    simulator = Simulator(loader)
    simulator.add_clock(1e-6)
    simulator.add_testbench(bench)
    simulator.run()
    assert given == file[-68:-4] and (given == table) != damaged
