"""Checks that hold for every operator. Each takes `build(builder, *tensors) -> tensor(s)` and the input arrays."""

import itertools

import numpy as np

from tilegrad.graph import Role, Tensor, is_float
from tilegrad.ops import LOWERINGS, OPERATORS, Backward, Builder, Call, Family, KernelCall
from tilegrad.ops.core.nest import LoopKind, region_of
from tilegrad.ops.core.regions import bounds, indices

MAX_TILES = 48


def lowered(op_type, *inputs, outputs=1, opset=23, domain="", declared=None, **attributes):
    """A `build` for one ONNX node. Each of `inputs` is a constant, None for an absent one, or `...` for the next
    tensor; tensors left over follow them."""

    def build(builder, *tensors):
        rest = iter(tensors)
        given = [next(rest) if item is ... else None if item is None else builder.constant(item) for item in inputs]
        shapes = tuple(declared or [None] * outputs)
        call = Call(builder, op_type, domain, opset, (*given, *rest), attributes, (True,) * outputs, shapes)
        results = LOWERINGS[op_type](call)
        assert call.asked >= set(attributes), f"{op_type} ignores {set(attributes) - call.asked}"
        return results if isinstance(results, Tensor) else list(results)[:outputs]

    return build


def built(build, *arrays):
    """The builder, its input tensors and its output tensors."""
    builder = Builder()
    inputs = [builder.declare(f"input{i}", a.shape, a.dtype, Role.INPUT) for i, a in enumerate(arrays)]
    results = build(builder, *inputs)
    return builder, inputs, [results] if isinstance(results, Tensor) else [t for t in results if t is not None]


def run(build, *arrays):
    """The values of the outputs, as a list."""
    builder, inputs, outputs = built(build, *arrays)
    values = _execute(builder, builder.nodes, inputs, arrays)
    return [values[tensor.name] for tensor in outputs]


def check_tiles(build, *arrays, seed=0, rounds=3):
    """Random tiles of every node, each shown only what its index maps name, add up to the whole node."""
    builder, inputs, _ = built(build, *arrays)
    values, rng = _execute(builder, builder.nodes, inputs, arrays), np.random.default_rng(seed)
    for node in builder.nodes:
        if OPERATORS[node.op].family is not Family.VIEW:
            for _ in range(rounds):
                _check_node(builder, node, values, rng)


def check_gradient(build, *arrays, wrt=None, seed=0):
    """The gradient rules agree with central differences in float64, for the inputs `wrt` (default: all floats).
    The backward nodes must tile too."""
    arrays = [a.astype(np.float64) if is_float(a.dtype) else a for a in arrays]
    wrt = [i for i, a in enumerate(arrays) if is_float(a.dtype)] if wrt is None else wrt
    rng = np.random.default_rng(seed)
    builder, inputs, outputs = built(build, *arrays)
    seeds = [(tensor, rng.standard_normal(tensor.shape)) for tensor in outputs if is_float(tensor.dtype)]
    forward = list(builder.nodes)
    gradients = _differentiate(builder, [inputs[i] for i in wrt], seeds)
    values = _execute(builder, builder.nodes, inputs, arrays)
    for node in builder.nodes[len(forward) :]:
        if OPERATORS[node.op].family is not Family.VIEW:
            _check_node(builder, node, values, rng)

    def loss(position, change):
        moved = [np.asarray(a + change) if i == position else a for i, a in enumerate(arrays)]
        results = _execute(builder, forward, inputs, moved)
        return sum(float(np.sum(results[tensor.name] * weights)) for tensor, weights in seeds)

    for position in wrt:
        name, shape = inputs[position].name, arrays[position].shape
        gradient = values[gradients[name].name] if name in gradients else np.zeros(shape)
        assert gradient.shape == shape
        for _ in range(4):
            direction = rng.standard_normal(shape)
            expected = (loss(position, 1e-6 * direction) - loss(position, -1e-6 * direction)) / 2e-6
            np.testing.assert_allclose(np.sum(gradient * direction), expected, rtol=1e-5, atol=1e-6, err_msg=name)


def _operands(builder, node):
    return [builder.tensors[name] for name in node.inputs], [builder.tensors[name] for name in node.outputs]


def _execute(builder, nodes, inputs, arrays):
    values = {name: value() if callable(value) else value for name, value in builder.values.items()}
    values.update({tensor.name: array for tensor, array in zip(inputs, arrays, strict=True)})
    for node in nodes:
        operator, (sources, targets) = OPERATORS[node.op], _operands(builder, node)
        results = operator.compute(operator.whole_tile(node.attrs, sources, targets), [values[n] for n in node.inputs])
        for tensor, result in zip(targets, results, strict=True):
            assert result.shape == tensor.shape, f"{node.op} gave {result.shape}, not {tensor.shape}"
            values[tensor.name] = result.astype(tensor.dtype)
    return values


def _differentiate(builder, wrt, seeds):
    forward, active, gradients = list(builder.nodes), {tensor.name for tensor in wrt}, {}
    for node in forward:
        if active.intersection(node.inputs):
            active.update(name for name in node.outputs if is_float(builder.tensors[name].dtype))

    def accumulate(name, gradient):
        assert gradient.shape == builder.tensors[name].shape
        gradients[name] = builder.add("add", gradients[name], gradient) if name in gradients else gradient

    for number, (tensor, weights) in enumerate(seeds):
        accumulate(tensor.name, builder.declare(f"seed{number}", tensor.shape, np.float64, Role.INPUT, weights))
    for node in reversed(forward):
        needed = tuple(name in active for name in node.inputs)
        if any(needed) and any(name in gradients for name in node.outputs):
            sources, targets = _operands(builder, node)
            incoming = tuple(gradients.get(name) for name in node.outputs)
            back = Backward(builder, node.attrs, tuple(sources), tuple(targets), incoming, needed)
            found = OPERATORS[node.op].gradient(back)
            assert found is not None, f"{node.op} has no gradient"
            for name, gradient, wanted in zip(node.inputs, found, needed, strict=True):
                if wanted and gradient is not None:
                    accumulate(name, gradient)
    return gradients


def _random_boxes(nest, rng):
    parts, count = [[span] for span in nest.box], 1
    for position in rng.permutation(len(parts)):
        loop = nest.loops[position]
        pieces = min(loop.size, int(rng.integers(2, 4)))
        if loop.kind is not LoopKind.WHOLE and pieces > 1 and count * pieces <= MAX_TILES:
            cuts = sorted(map(int, rng.choice(np.arange(1, loop.size), pieces - 1, replace=False)))
            parts[position] = [range(*pair) for pair in itertools.pairwise([0, *cuts, loop.size])]
            count *= pieces
    return list(itertools.product(*parts))


def _window(array, region, rng):
    """A dense window, at times wider than it need be, with poison outside the region; and where it starts."""
    poison = np.nan if is_float(array.dtype) else True if array.dtype == bool else np.iinfo(array.dtype).max
    poisoned = np.full(array.shape, poison, array.dtype)
    touched = np.ix_(*map(indices, region))
    poisoned[touched] = array[touched]
    margin = int(rng.integers(2))
    cuts = [slice(max(0, span.start - margin), span.stop + margin) for span in bounds(region)]
    window = poisoned[(*cuts, ...)]
    window.flags.writeable = False
    return window, tuple(cut.start for cut in cuts)


def _check_node(builder, node, values, rng):
    operator, (sources, targets) = OPERATORS[node.op], _operands(builder, node)
    nest = operator.nest(node.attrs, sources, targets)
    boxes = _random_boxes(nest, rng)
    points, whole_points = sum(map(nest.points, boxes)), nest.points(nest.box)
    # Every tile of a scatter looks at all its updates, so splitting it adds work.
    assert points == whole_points if nest.work is None else points >= whole_points
    if not all(nest.box):
        return
    merged = [{} for _ in targets]
    for box in boxes:
        shown = [
            _window(values[t.name], region_of(index_map, box, t.shape), rng)
            for t, index_map in zip(sources, nest.inputs, strict=True)
        ]
        windows = tuple(bounds(region_of(m, box, t.shape)) for t, m in zip(targets, nest.outputs, strict=True))
        tile = KernelCall(
            node.attrs, tuple(sources), tuple(targets), box, tuple(origin for _, origin in shown), windows
        )
        results = operator.compute(tile, [window for window, _ in shown])
        for parts, window, result in zip(merged, windows, results, strict=True):
            assert result.shape == tuple(map(len, window)), f"{node.op} gave {result.shape} for {window}"
            parts[window] = operator.combine(parts[window], result) if window in parts else result
    for tensor, parts in zip(targets, merged, strict=True):
        whole, writes = np.zeros(tensor.shape, tensor.dtype), np.zeros(tensor.shape, int)
        for window, result in parts.items():
            cuts = tuple(slice(span.start, span.stop) for span in window)
            whole[cuts] = result
            writes[cuts] += 1
        assert (writes == 1).all(), f"the tiles of {node.op} do not cover {tensor.name} exactly once"
        tolerance = {2: 1e-2, 4: 1e-5, 8: 1e-10}[tensor.dtype.itemsize] if is_float(tensor.dtype) else 0
        np.testing.assert_allclose(
            whole.astype(float), values[tensor.name].astype(float), rtol=tolerance, atol=tolerance, err_msg=node.op
        )
