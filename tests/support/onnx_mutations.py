"""Damages ONNX models at random, and puts whatever still loads through the whole product."""

import copy
import math
import random
from dataclasses import replace

import numpy as np
from onnx import AttributeProto, TensorProto, defs, helper, numpy_helper

import tilegrad as tg
from chips import chip
from tilegrad.graph import is_float
from tilegrad.importers import UnboundDimensionsError
from tilegrad.ops import LOWERINGS

INTEGERS = [0, 0, 1, 1, -1, -1, 2, 2, 3, -2, 4, 5, -7, 64, 1000, 10**5, 2**31, 10**12, 2**63 - 1, -(2**63)]
SIZES = [0, 0, 1, 1, 1, 2, 3, 4, 7, 64, -1, 10**5, 2**31, 2**40]
FLOATS = [0.0, 1.0, -1.0, 0.5, 3.0, 1e-30, 1e6, 1e30, math.inf, -math.inf, math.nan]
WORDS = ["", "SAME_UPPER", "VALID", "reflect", "linear", "cubic", "mean", "none", "reverse", "ij,jk", "Relu", "é"]
TYPES = [1, 1, 2, 3, 6, 7, 7, 9, 9, 10, 11, 13, 16, 0, 8, 14, 17, 22, 99]
RUNNABLE_ELEMENTS = 1 << 20
CHIP = chip(cores=2, sram_bytes=1 << 14)


def _value(rng, kind):
    pools = {AttributeProto.INT: INTEGERS, AttributeProto.FLOAT: FLOATS, AttributeProto.STRING: WORDS}
    lists = {AttributeProto.INTS: INTEGERS, AttributeProto.FLOATS: FLOATS, AttributeProto.STRINGS: WORDS}
    if kind in lists:
        return rng.choices(lists[kind], k=rng.randint(1, 4))
    return rng.choice(pools[kind]) if kind in pools else numpy_helper.from_array(np.ones(rng.randrange(3), "f"))


def _edit_list(rng, items, pool):
    position, action = rng.randrange(len(items) + 1), rng.random()
    if position == len(items) or action < 0.15:
        items.insert(position, rng.choice(pool))
    elif action < 0.3:
        del items[position]
    else:
        items[position] = rng.choice(pool)


def _change_attribute(rng, model, node):
    if not node.attribute:
        return _add_attribute(rng, model, node)
    attribute, action = rng.choice(node.attribute), rng.random()
    if action < 0.15:
        node.attribute.remove(attribute)
    elif action < 0.8 and attribute.ints:
        _edit_list(rng, attribute.ints, INTEGERS)
    else:
        kind = attribute.type if action < 0.9 else rng.randint(1, 8)
        attribute.CopyFrom(helper.make_attribute(attribute.name, _value(rng, kind)))
    return None


def _add_attribute(rng, model, node):
    known = defs.get_schema(node.op_type).attributes if defs.has(node.op_type) else {}
    name = rng.choice(sorted(known) or ["axis", "axes", "alpha", "scale", "seed"])
    kind = int(known[name].type) if known and rng.random() < 0.9 else rng.randint(1, 8)
    node.attribute.append(helper.make_attribute(name, _value(rng, kind)))


def _change_wires(rng, model, node):
    names = ["", *(value.name for value in (*model.graph.input, *model.graph.initializer))]
    if rng.random() < 0.75:
        _edit_list(rng, node.input, [*names, *rng.choice(model.graph.node).output])
    else:
        _edit_list(rng, node.output, ["", "extra", "another"])


def _change_operator(rng, model, node):
    node.op_type = rng.choice(sorted(LOWERINGS))
    if rng.random() < 0.7:
        node.ClearField("attribute")


def _change_opset(rng, model, node):
    rng.choice(model.opset_import).version = rng.choice([-1, 0, 1, 6, 7, 10, 11, 13, 18, 23, 99, 2**40])


def _change_input(rng, model, node):
    if model.graph.input:
        declared = rng.choice(model.graph.input).type.tensor_type
        sizes = [dim.dim_value or 2 for dim in declared.shape.dim]
        if rng.random() < 0.3:
            declared.elem_type = rng.choice(TYPES)
        else:
            _edit_list(rng, sizes, SIZES)
            declared.CopyFrom(helper.make_tensor_type_proto(declared.elem_type, sizes).tensor_type)


def _change_everywhere(rng, model, node):
    """One size or one type in all the inputs, so that they still suit each other."""
    declared = [value.type.tensor_type for value in model.graph.input]
    dims = [dim for tensor in declared for dim in tensor.shape.dim]
    if dims and rng.random() < 0.7:
        old, new = rng.choice(dims).dim_value, rng.choice(SIZES)
        for dim in dims:
            dim.dim_value = new if dim.dim_value == old else dim.dim_value
    else:
        new = rng.choice(TYPES)
        for tensor in declared:
            tensor.elem_type = new if tensor.elem_type == TensorProto.FLOAT else tensor.elem_type


def _change_stored(rng, model, node):
    tensors = [*model.graph.initializer, *(a.t for each in model.graph.node for a in each.attribute if a.HasField("t"))]
    if not tensors:
        return
    tensor, action = rng.choice(tensors), rng.random()
    if action < 0.1:
        _edit_list(rng, tensor.dims, SIZES)
    elif action < 0.2:
        tensor.data_type = rng.choice(TYPES)
    elif tensor.data_type in (TensorProto.FLOAT, TensorProto.INT64):
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        values = np.frombuffer(tensor.raw_data, dtype, len(tensor.raw_data) // dtype.itemsize).tolist()
        _edit_list(rng, values, FLOATS if dtype.kind == "f" else INTEGERS)
        shape = tuple(tensor.dims) if len(values) == math.prod(tensor.dims) and min(tensor.dims, default=1) > 0 else -1
        tensor.CopyFrom(numpy_helper.from_array(np.array(values, dtype).reshape(shape), tensor.name))


_EDITS = [_change_attribute, _add_attribute, _change_input, _change_everywhere, _change_stored] * 2
_EDITS += [_change_wires, _change_operator, _change_opset]


def mutated(model, rng):
    """A copy with one to three edits that protobuf allows."""
    model = copy.deepcopy(model)
    for edit in rng.choices(_EDITS, k=rng.choice([1, 1, 1, 2, 3])):
        edit(rng, model, rng.choice(model.graph.node))
    return model


def mutated_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        position, action = rng.randrange(len(data)), rng.random()
        if action < 0.5:
            data[position] ^= 1 << rng.randrange(8)
        elif action < 0.9:
            data[position] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.randrange(256)])
        else:
            del data[position + 1 : position + rng.choice([2, 9, len(data)])]
    return bytes(data)


def batch_for(graph):
    """Values for the inputs, and for the weights that have none."""
    rng = np.random.default_rng(0)
    tensors = [graph.tensors[name] for name in (*graph.inputs, *graph.parameters) if name not in graph.values]
    return {tensor.name: rng.uniform(0.1, 1.9, tensor.shape).astype(tensor.dtype) for tensor in tensors}


def _load(source):
    try:
        return tg.load_workload(source)
    except UnboundDimensionsError as error:
        return tg.load_workload(source, dict.fromkeys(error.names, 2))


def _is_small(graph):
    return all(math.prod(size or 1 for size in t.shape) <= RUNNABLE_ELEMENTS for t in graph.tensors.values())


def _run(graph):
    if _is_small(graph):
        tg.run(graph, batch_for(graph))


def _step(graph):
    if graph.trainable:
        return graph
    if graph.values.keys() & graph.parameters or not _is_small(graph):
        return tg.make_training(graph, "mse", tg.SGD(lr=0.1))
    # A lone node has no weights, so its float inputs stand in for some.
    weights = {name: value for name, value in batch_for(graph).items() if is_float(value.dtype)}
    fed = tuple(name for name in graph.inputs if name not in weights)
    model = replace(graph, inputs=fed, values={**graph.values, **weights}, origin=None)
    return tg.make_training(model, "mse", tg.SGD(lr=0.1), trainable=list(weights) or None)


def _train(graph):
    if _is_small(step := _step(graph)):
        tg.Trainer(step).step(batch_for(step))


def _analyze(graph):
    try:
        graph = _step(graph)
    except tg.TilegradError as error:
        _require_no_exhaustion(error)
    result = tg.analyze(graph, CHIP)
    assert tg.audit(result) == []
    if _is_small(graph):
        tg.verify(result, batch_for(graph))


def stages_passed(source, analyze=True):
    """Which of 'load', 'run', 'train' and 'analyze' give a result. The others end in a `TilegradError`."""
    try:
        graph = _load(source)
    except tg.TilegradError as error:
        _require_no_exhaustion(error)
        return []
    passed = ["load"]
    for name, stage in ({"run": _run, "train": _train} | ({"analyze": _analyze} if analyze else {})).items():
        try:
            stage(graph)
            passed.append(name)
        except tg.TilegradError as error:
            _require_no_exhaustion(error)
    return passed


def _require_no_exhaustion(error):
    while error:
        assert not isinstance(error, MemoryError), "a limit should have refused this"
        error = error.__cause__ or error.__context__


def seed_of(case):
    """A case of ONNX's node suite with its short inputs stored, as shapes and axes are in a real model."""
    model = copy.deepcopy(case.model)
    for position, (value, data) in enumerate(zip(case.model.graph.input, case.data_sets[0][0], strict=False)):
        is_short = isinstance(data, np.ndarray | np.generic) and data.size <= 8 and data.ndim <= 1
        if is_short and data.dtype.kind in ("fiub" if position or not data.ndim else "iub"):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(data), value.name))
            model.graph.input.remove(value)
    return model


def generator(*key):
    return random.Random(repr(key))
