"""Seeded random quantized networks, built from every kind of layer."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from nearfab.core import functions, reference
from nearfab.core.network import (
    INPUT,
    LINEAR,
    PIXELS,
    RELU,
    Activation,
    Add,
    Concat,
    Conv,
    Format,
    Network,
    Pool,
    Product,
    Table,
    Window,
)

seeds = st.integers(0, 2**32 - 1)
EXTRA_BLOCKS = ("table", "concat", "excite", "product", "border_average")


def random_images(shape, count, seed=0):
    """All 0, all 255, pixels at either extreme, then uniform noise."""
    images = np.random.default_rng(seed).integers(0, 256, (count, *shape), dtype=np.uint8)
    images[:1], images[1:2] = 0, 255
    images[2:3] = np.where(images[2:3] < 128, 0, 255)
    return images


def random_network(seed, blocks=None, shape=None, extra=()):
    """A small network whose ranges are calibrated, so that its logits depend on its input.

    It holds at least one of the `extra` blocks, which are named in EXTRA_BLOCKS.
    """
    builder = _Builder(seed, shape)
    kinds = [builder.conv] * 3 + [builder.pool] * 2 + [builder.residual, builder.depthwise]
    extras = [getattr(builder, name) for name in extra]
    count = blocks or builder.pick(1, 2, 3, 4)
    certain = builder.rng.integers(count) if extra else None
    for block in range(count):
        builder.pick(*(extras if block == certain else kinds + extras))()
    builder.head()
    if "table" in extra and builder.pick(True, False, False, False):
        builder.table()
    return Network(builder.input_shape, tuple(builder.layers), PIXELS)


class _Builder:
    def __init__(self, seed, shape):
        self.rng = np.random.default_rng(seed)
        rows = self.pick(1, 5, 6, 7, 8, 9, 12)
        self.input_shape = shape or (rows, self.pick(5, 6, 7, 8, 11), self.pick(1, 1, 2, 3))
        self.maps = {INPUT: random_images(self.input_shape, 12, seed).astype(np.float64)}
        self.exponents = {INPUT: 0}
        self.layers = []
        self.last = INPUT

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    @property
    def shape(self):
        return self.maps[self.last].shape[1:]

    def activation(self):
        return self.pick(RELU, RELU, RELU, LINEAR, Activation(0.125), Activation(0.0, 6.0))

    def window(self, largest):
        kernel = tuple(int(self.rng.integers(1, min(n, largest) + 1)) for n in self.shape[:2])
        stride = self.pick((1, 1), (1, 1), (2, 2), (1, 2), (3, 1), kernel)
        pads = tuple(int(self.rng.integers(size)) for size in kernel * 2)
        return Window(kernel, stride, self.pick((0, 0, 0, 0), pads))

    def add(self, layer, rounded=True):
        total = reference.total(layer, [self.maps[name] for name in layer.inputs])
        values = reference.activate(layer.activation, total)
        if rounded:
            bits, signed = self.pick(3, 4, 6, 8, 8), bool(layer.activation.slope)
            reach = max(np.quantile(np.abs(values), 0.98), 2.0**-6)
            exponent = int(np.ceil(np.log2(reach))) - (bits - signed)
            output = Format(bits, signed, exponent, self.pick("floor", "floor", "even"))
            layer = replace(layer, output=output)
        self.exponents[layer.name] = (
            layer.output.exponent if rounded else self.exponents[layer.inputs[0]]
        )
        self.maps[layer.name] = reference.round_to(layer.output, values)
        self.layers.append(layer)
        self.last = layer.name

    def named(self, kind):
        return {"name": f"{kind}{len(self.layers)}", "inputs": (self.last,)}

    def conv(self, window=None, units=None, groups=None, activation=None, rounded=True):
        window, units = window or self.window(4), units or self.pick(1, 2, 3, 4, 6, 8)
        channels = self.shape[2]
        groups = groups or (self.pick(1, 1, 2) if channels % 2 == units % 2 == 0 else 1)
        bits = self.pick(2, 3, 4, 5, 8)
        limit = 1 << bits - 1
        size = (*window.kernel, channels // groups, units)
        integers = self.rng.integers(-limit + self.pick(0, 1), limit, size)
        integers *= self.rng.random(size) < self.pick(1, 1, 0.6)
        # Totals come out near ReLU6's ceiling, whatever the scale of the input.
        spread = max(self.maps[self.last].std(), 2.0**-6) * limit * np.sqrt(np.prod(size[:3]))
        scales = int(np.round(np.log2(6 / spread))) + self.rng.integers(0, self.pick(1, 3), units)
        conv = Conv(
            **self.named("conv"),
            weights=np.ldexp(integers, scales).astype(np.float32),
            bias=np.zeros(units, np.float32),
            stride=window.stride,
            pads=window.pads,
            groups=groups,
            activation=activation or self.activation(),
        )
        mean = reference.total(conv, [self.maps[self.last]]).mean(axis=(0, 1, 2))
        step = 2.0 ** (scales + self.exponents[self.last])
        bias = np.round((self.rng.normal(1, 1, units) - mean) / step) * step
        self.add(replace(conv, bias=bias.astype(np.float32)), rounded)

    def depthwise(self):
        channels = self.shape[2]
        self.conv(self.window(3), channels * self.pick(1, 1, 2), channels)

    def pool(self):
        kind = self.pick("max", "max", "average")
        self.add(Pool(**self.named(kind), kind=kind, window=self.window(3)), kind == "average")

    def residual(self):
        skip, channels = self.last, self.shape[2]
        for _ in range(self.pick(1, 2)):
            self.conv(self.pick(Window((3, 3), pads=(1, 1, 1, 1)), Window((1, 1))), channels)
        name = self.named("add")["name"]
        self.add(Add(name=name, inputs=(self.last, skip), activation=self.activation()))

    def border_average(self):
        kernel = self.pick((3, 3), (3, 3), (2, 2), (1, 3), (3, 4))
        pads = [size // 2 for size in kernel] + [self.pick(size // 2, size - 1) for size in kernel]
        window = Window(kernel, self.pick((1, 1), (1, 1), (2, 2)), tuple(pads))
        self.add(Pool(**self.named("mean"), kind="average", window=window, counts_padding=False))

    def table(self):
        if self.layers and self.layers[-1].output is None:
            self.add(self.layers.pop())
        channels, reach = self.shape[2], max(np.abs(self.maps[self.last]).max(), 2.0**-6)
        gains = 2.0 ** self.rng.integers(0, self.pick(1, 2, 4), channels)
        self.add(
            Table(
                **self.named("table"),
                function=self.pick(functions.HARD_SWISH, *functions.NAMED.values()),
                input_gains=gains * reach / 8,
                output_gains=self.pick(np.ones(channels), gains),
            )
        )

    def concat(self):
        source, branches = self.last, [self.last] * self.pick(0, 1, 1)
        for _ in range(self.pick(2, 2, 3) - len(branches)):
            self.last = source
            self.conv(self.pick(Window((3, 3), pads=(1, 1, 1, 1)), Window((1, 1))))
            branches.insert(self.pick(0, len(branches)), self.last)
        name, activation = self.named("concat")["name"], self.pick(LINEAR, LINEAR, RELU)
        self.add(Concat(name=name, inputs=tuple(branches), activation=activation))

    def excite(self):
        """Squeeze and excite: a map times a vector that is computed from its mean."""
        source, (rows, columns, channels) = self.last, self.shape
        self.add(Pool(**self.named("mean"), kind="average", window=Window((rows, columns))))
        if self.pick(True, False):
            self.conv(Window((1, 1)), groups=1, activation=RELU)
        self.conv(Window((1, 1)), channels, 1)
        self.add(Product(name=self.named("product")["name"], inputs=(source, self.last)))

    def product(self):
        source = self.last
        if self.pick(True, True, False):
            self.conv(self.pick(Window((3, 3), pads=(1, 1, 1, 1)), Window((1, 1))), self.shape[2])
        name = self.named("product")["name"]
        self.add(Product(name=name, inputs=(self.last, source), activation=self.activation()))

    def head(self):
        if self.pick(True, False, False):
            self.add(Pool(**self.named("mean"), kind="average", window=Window(self.shape[:2])))
        if self.pick(True, False, False):
            self.conv(Window(self.shape[:2]), self.pick(4, 6, 9), 1)
        self.conv(Window(self.shape[:2]), self.pick(2, 3, 5, 10), 1, LINEAR, rounded=False)
