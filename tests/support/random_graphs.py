"""Seeded random networks, training steps and accelerators, for property tests."""

import math
import random
from dataclasses import replace

import numpy as np
from onnx import TensorProto

import tilegrad as tg
from chips import chip
from onnx_models import Model
from tilegrad.accelerator.records import Slot
from tilegrad.ops import Family


class RandomNetwork:
    """A chain of layers on a tensor of four axes, some of which reach back to an earlier tensor or weight."""

    def __init__(self, rng):
        self.rng, self.values, self.model = rng, np.random.default_rng(rng.getrandbits(32)), Model()
        self.shape = [rng.randint(2, 3), rng.randint(2, 6), rng.randint(3, 9), rng.randint(3, 13)]
        self.weights, self.earlier = {}, []
        if rng.random() < 0.25:
            tokens = self.model.input("tokens", self.shape[:3], TensorProto.INT64)
            self.x = self.model.node("Gather", self.weight(rng.randint(2, 40), self.shape[3]), tokens)
        else:
            self.x = self.model.input("x", self.shape)
        layers = [self.product, self.convolution, self.pool, self.norm, self.softmax, self.dropout, self.gather]
        layers += [self.reduction, self.views, self.activation, self.residual, self.attention]
        for layer in [rng.choice(layers[:2]), *rng.choices(layers, k=rng.randint(2, 7))]:
            self.earlier.append((self.x, list(self.shape)))
            layer()
        self.apply("Flatten")
        self.apply("Gemm", self.weight(math.prod(self.shape[1:]), classes := rng.randint(2, 9)), self.weight(classes))

    def apply(self, op_type, *inputs, **attributes):
        self.x = self.model.node(op_type, self.x, *inputs, **attributes)

    def weight(self, *shape):
        if shape not in self.weights or self.rng.random() < 0.5:
            value = self.values.standard_normal(shape) / math.sqrt(math.prod(shape) / min(shape))
            self.weights[shape] = self.model.constant(value.astype(np.float32), f"w.{len(self.model.initializers)}")
        return self.weights[shape]

    def product(self):
        columns = self.rng.choice([self.shape[3], self.rng.randint(2, 17)])
        self.apply("MatMul", self.weight(self.shape[3], columns))
        self.shape[3] = columns

    def window(self, dilation=1):
        kernel = [self.rng.randint(1, min(3, (size - 1) // dilation + 1)) for size in self.shape[2:]]
        strides = [self.rng.randint(1, 2) if size > 3 else 1 for size in self.shape[2:]]
        pads = [self.rng.randrange(size) for size in kernel * 2]
        for axis in range(2):
            room = self.shape[2 + axis] + pads[axis] + pads[axis + 2] - dilation * (kernel[axis] - 1) - 1
            self.shape[2 + axis] = room // strides[axis] + 1
        return {"kernel_shape": kernel, "strides": strides, "pads": pads}

    def convolution(self):
        groups, dilation = self.rng.choice([1, 1, self.shape[1]]), self.rng.choice([1, 1, 2])
        window, channels = self.window(dilation), groups * self.rng.randint(1, 6 if groups == 1 else 2)
        weight = self.weight(channels, self.shape[1] // groups, *window["kernel_shape"])
        self.apply("Conv", weight, self.weight(channels), group=groups, dilations=[dilation] * 2, **window)
        self.shape[1] = channels

    def pool(self):
        self.apply(self.rng.choice(["MaxPool", "AveragePool"]), **self.window())

    def norm(self):
        if self.rng.random() < 0.5:
            self.apply("LayerNormalization", self.weight(self.shape[3]), self.weight(self.shape[3]))
            return
        channels = self.shape[1]
        operands = (self.weight(channels), self.weight(channels), *np.ones((2, channels), np.float32))
        self.x = self.model.node("BatchNormalization", self.x, *operands, outputs=3, training_mode=1)[0]

    def softmax(self):
        self.apply(self.rng.choice(["Softmax", "LogSoftmax"]), axis=self.rng.randint(1, 3))

    def dropout(self):
        self.apply("Dropout", np.float32(0.25), np.True_)

    def gather(self):
        axis = self.rng.randint(1, 3)
        rows = self.values.integers(0, self.shape[axis], self.rng.randint(2, 7))
        if self.rng.random() < 0.5:
            self.apply("Gather", rows, axis=axis)
        else:
            self.apply("Gather", self.model.input(f"rows{len(self.earlier)}", rows.shape, TensorProto.INT64), axis=axis)
        self.shape[axis] = len(rows)

    def reduction(self):
        axes = sorted(self.rng.sample(range(4), self.rng.randint(1, 4)))
        self.apply("Sub", self.model.node(self.rng.choice(["ReduceMean", "ReduceMax"]), self.x, axes))

    def views(self):
        for kind in self.rng.choices(["transpose", "reshape", "slice", "concat", "pad"], k=self.rng.randint(1, 3)):
            axis, shape = self.rng.randint(1, 3), self.shape
            if kind == "transpose":
                order = [0, *self.rng.sample([1, 2, 3], 3)]
                self.apply("Transpose", perm=order)
                self.shape = [shape[each] for each in order]
            elif kind == "reshape":
                self.shape = [shape[0], *self.rng.sample(shape[1:], 3)]
                self.apply("Reshape", self.shape)
            elif kind == "slice":
                start, stop, step = self.rng.choice([(0, 999, 2), (shape[axis] // 2, 999, 1), (-1, -999, -1)])
                self.apply("Slice", [start], [stop], [axis], [step])
                shape[axis] = len(range(shape[axis])[start:stop:step])
            elif kind == "concat":
                self.apply("Concat", self.rng.choice([self.x, self.model.node("Tanh", self.x)]), axis=axis)
                shape[axis] *= 2
            else:
                self.apply("Pad", [1, 2], np.float32(0), [axis])
                shape[axis] += 3

    def activation(self):
        self.apply(self.rng.choice(["Relu", "Tanh", "Sigmoid", "Erf"]))

    def residual(self):
        other = self.rng.choice([name for name, shape in self.earlier if shape == self.shape])
        self.apply(self.rng.choice(["Add", "Mul"]), other)

    def attention(self):
        scores = self.model.node("MatMul", self.x, self.model.node("Transpose", self.x, perm=[0, 1, 3, 2]))
        self.x = self.model.node("MatMul", self.model.node("Softmax", scores), self.x)


def random_step(seed):
    """Every fifth is forward only; the others take the optimizers in turn."""
    rng = random.Random(seed)
    network = RandomNetwork(rng)
    step = network.model.load(network.x)
    if seed % 5:
        optimizers = [None, tg.SGD(lr=0.1), tg.SGD(lr=0.1, momentum=0.9), tg.Adam(), tg.AdamW(), tg.LAMB()]
        optimizer = optimizers[seed % 6]
        loss = rng.choice(["cross_entropy", "cross_entropy", "mse", "l1", "bce_with_logits"])
        clip_norm = rng.choice([None, None, 0.5]) if optimizer else None
        step = tg.make_training(step, loss, optimizer, clip_norm=clip_norm, accumulate=rng.choice([1, 1, 2, 3]))
    return tg.with_precision(step, rng.choice(["fp32", "fp32", "fp16", "bf16"]))


def random_chip(seed):
    rng = random.Random(f"chip {seed}")
    cores, wiring = rng.randint(1, 5), rng.choice(["bus", "star", "chain", "shared"])
    sram_bytes = int(1500 * 40 ** rng.random()) * (cores if wiring == "shared" else 1)
    made = chip(cores, sram_bytes, (rng.randint(1, 7), rng.randint(1, 5)), rng.choice([1, 7, 64, 1000]), wiring)
    if rng.random() < 0.35:
        made = _with_split_homes(made, rng.choice(list(Slot)), sram_bytes // 2 + 1)
    if cores > 1 and rng.random() < 0.35:
        vector = replace(made.cores[-1], families=(Family.POOL, Family.REDUCTION, Family.ELEMENTWISE))
        families = rng.choice([(Family.PRODUCT,), made.cores[0].families])
        made = replace(made, cores=(*(replace(core, families=families) for core in made.cores[:-1]), vector))
    return made


def _with_split_homes(made, slot, size_bytes):
    """One slot's operands live in a second memory beside each first one."""
    twins = {each.name: replace(each, name=f"{each.name}2", capacity_bytes=size_bytes) for each in made.memories}

    def both(names):
        return (*names, *(twins[name].name for name in names if name in twins))

    def split(core):
        (level,) = core.datapath.levels
        levels = (
            replace(level, slots=tuple(each for each in Slot if each is not slot)),
            replace(level, name="sram2", slots=(slot,), size_bytes=size_bytes),
        )
        homes = tuple(twins[home].name if at == slot else home for at, home in enumerate(core.homes))
        return replace(core, datapath=replace(core.datapath, levels=levels), homes=homes)

    channels = tuple(replace(c, senders=both(c.senders), receivers=both(c.receivers)) for c in made.channels)
    memories = (*made.memories, *twins.values())
    return replace(made, cores=tuple(map(split, made.cores)), memories=memories, channels=channels)
