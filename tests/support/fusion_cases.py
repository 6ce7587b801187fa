"""Small networks, and the checks that the tests of fusion, mappings and the search share."""

import itertools
from dataclasses import replace

import numpy as np

import tilegrad as tg
from chips import ALL_WORK, chip
from onnx_models import Model


def checked(step, accelerator, **options):
    """A result whose schedule is legal and computes the right numbers."""
    result = tg.analyze(step, accelerator, progress=False, **options)
    assert tg.audit(result) == []
    assert tg.verify(result).ok
    return result


def weight(model, name, *shape):
    return model.constant(np.random.default_rng(list(shape)).normal(0, 0.2, shape).astype("float32"), name)


def perceptron(rows=16, widths=(24, 32, 8)):
    """The nodes are Gemm0, Relu1, Gemm2, Relu3 and so on."""
    model = Model()
    x = model.input("x", [rows, widths[0]])
    for layer, shape in enumerate(itertools.pairwise(widths)):
        x = model.node("Gemm", x, weight(model, f"{layer}.weight", *shape), weight(model, f"{layer}.bias", shape[1]))
        x = model.node("Relu", x)
    return model.load(x)


def convolutions(size=48, stride=1, pad=1, dilation=1, pool=False):
    """3 x 3 convolutions from 2 channels through 8 and 8 to 2. The middle one takes the arguments."""
    model = Model()
    x = model.node("Conv", model.input("x", [1, 2, size, size]), weight(model, "a.weight", 8, 2, 3, 3), pads=[1] * 4)
    x = model.node("Relu", x)
    if pool:
        x = model.node("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
    middle = {"strides": [stride] * 2, "pads": [pad] * 4, "dilations": [dilation] * 2}
    x = model.node("Relu", model.node("Conv", x, weight(model, "b.weight", 8, 8, 3, 3), **middle))
    return model.load(model.node("Conv", x, weight(model, "c.weight", 2, 8, 3, 3), pads=[1] * 4))


def mixed_chip(sram_bytes):
    """core0 and core1 run products, and core2 everything else."""
    plain = chip(3, sram_bytes)
    kinds = (ALL_WORK[:1], ALL_WORK[:1], ALL_WORK[1:])
    return replace(plain, cores=tuple(replace(c, families=k) for c, k in zip(plain.cores, kinds, strict=True)))


def offchip_tensors(result):
    return set(result.buffers.tensor[result.buffers.memory == "offchip"])


def groups(result):
    return list(dict.fromkeys(group_step.group for group_step in result.schedule.tiling.group_steps))


def fused_sources(result):
    return [{node.source for node in group.nodes} for group in groups(result)]
