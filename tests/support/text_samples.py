"""A small sample of each kind of text file, and what reading it gives."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
from ruamel.yaml import YAML

import tilegrad as tg
from checkout import ROOT
from onnx_models import Model

FORMATS = ROOT / "tests/data/formats"


def stream_core(size, **memories):
    array = {"dimensions": ["D1"], "sizes": [size], "unit_energy": 0.5}
    return {"name": "engine", "memories": memories, "operational_array": array, "dataflows": {"D1": ["K, 4"]}}


def stream_memory(bits):
    allocation = [f"{operand}, {flow}" for operand in ("I1", "I2", "O") for flow in ("fh", "tl")]
    port = {"name": "rw", "type": "read_write", "bandwidth_min": 8, "bandwidth_max": 1000, "allocation": allocation}
    costs = {"r_cost": 8, "w_cost": 16}
    return {"size": bits, **costs, "operands": ["I1", "I2", "O"], "ports": [port], "served_dimensions": ["D1"]}


SRAM, DRAM = stream_memory(8 * 2 * 2**20), stream_memory(8 * 2 * 10**9)
CORE = stream_core(4, sram=SRAM) | {"type": "compute", "operator_types": ["Gemm", "Add"]}
STREAM = {
    "name": "pair",
    "cores": {0: "moteur é.yaml", 1: CORE, 2: stream_core(0, dram=DRAM)},
    "offchip_core_id": 2,
    "core_connectivity": [
        {"type": "link", "cores": [0, 1], "bandwidth": 1000, "unit_energy_cost": 2},
        {"type": "bus", "cores": [0, 1, 2], "bandwidth": 64},
    ],
    "core_memory_sharing": ["0, 1"],
    "bandwidth": {"2.dram.rw": {"ceiling": 48}},
}
STREAM_MAPPING = [
    {"name": "default", "core_allocation": [0, 1], "inter_core_tiling": ["K, *"]},
    {"name": "Gemm", "core_allocation": [2, 3], "intra_core_tiling": ["D, all"], "inter_core_tiling": ["K, 1000"]},
]
ONNX_RECIPE = {"model": "modèles/net é.onnx", "dims": {"rows": 1000}, "output": "MatMul0.0", "trainable": ["fc.*"]}


def write_neighbours(folder):
    """The files that the samples name."""
    (folder / "cores").mkdir(parents=True)
    YAML(typ="safe").dump(CORE, folder / "cores/moteur é.yaml")
    m = Model()
    product = m.node("MatMul", m.input("x", ["rows", 4]), m.constant(np.ones((4, 3), np.float32), "fc.weight"))
    (folder / "modèles").mkdir()
    onnx.save(m.proto(product), folder / "modèles/net é.onnx")


@cache
def tiny_step():
    return tg.load_workload({"model": "mlp", "config": {"features": 8, "hidden": [8, 4]}, "dims": {"batch": 2}})


def read_accelerator(source):
    return replace(tg.load_accelerator(source), notes=())


def read_recipe(source):
    step = tg.load_workload(source)
    return step.nodes, step.tensors, step.dims, step.trainable, step.micro_batches, step.value(step.learning_rate)


def read_mapping(source):
    tiling = tg.tile(tiny_step(), "systolic_quad", mapping=source)
    return tiling.strategy, tiling.tiles.to_csv()


class Kind(NamedTuple):
    data: dict | list
    read: Callable
    analyze: Callable


def _fixture(name):
    return YAML(typ="safe").load(FORMATS / name)


def _on_chip(source):
    return tg.analyze(tiny_step(), source)


def _of_recipe(source):
    return tg.analyze(source, "edge_npu")


def _with_mapping(source):
    return tg.analyze(tiny_step(), "systolic_quad", mapping=source)


KINDS = {
    "accelerator": Kind(_fixture("accelerator_v1.yaml"), read_accelerator, _on_chip),
    "stream": Kind(STREAM, read_accelerator, _on_chip),
    "zigzag": Kind(stream_core(4, sram=SRAM, dram=DRAM), read_accelerator, _on_chip),
    "recipe": Kind(_fixture("recipe_v1.yaml"), read_recipe, _of_recipe),
    "llama_recipe": Kind(_fixture("recipe_v1_llama.yaml"), read_recipe, _of_recipe),
    "onnx_recipe": Kind(ONNX_RECIPE, read_recipe, _of_recipe),
    "mapping": Kind(_fixture("mapping_v1.yaml"), read_mapping, _with_mapping),
    "stream_mapping": Kind(STREAM_MAPPING, read_mapping, _with_mapping),
}


def places(data, where=()):
    """The path to each value, and the value."""
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        yield (*where, key), value
        if isinstance(value, dict | list):
            yield from places(value, (*where, key))


def with_value(data, where, value):
    if not where:
        return value
    changed = data.copy()
    changed[where[0]] = with_value(data[where[0]], where[1:], value)
    return changed


def block_yaml(data, key=str, scalar=None, depth=0):
    """One key or item a line. `key` and `scalar` give the text of each."""
    lines = []
    for name, value in data.items() if isinstance(data, dict) else ((None, item) for item in data):
        start = "  " * depth + ("-" if name is None else f"{key(name)}:")
        if isinstance(value, dict | list) and value:
            lines.append(f"{start}\n{block_yaml(value, key, scalar, depth + 1)}")
        else:
            lines.append(f"{start} {(scalar or plain_scalar)(value)}\n")
    return "".join(lines)


def plain_scalar(value):
    return f'"{value}"' if isinstance(value, str) and not value[:1].isalnum() else str(value)
