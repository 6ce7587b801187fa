"""A small file may ask for any amount of memory and time. Past a limit it is refused at once, by name."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import tilegrad as tg
from capped import capped
from onnx_models import function, parsed
from tilegrad.ops.core import limits

HUGE = 10**12


def load(source):
    return tg.load_workload(source).name


def calls(depth, fan_out):
    """Each function calls the next one `fan_out` times."""
    bodies = [" ".join(f"t{i + 1} = local.F{level + 1}(t{i})" for i in range(fan_out)) for level in range(depth)]
    functions = [function(f"F{level} (t0) => (t{fan_out}) {{ {body} }}") for level, body in enumerate(bodies)]
    return one("y = local.F0(x)", functions=" ".join(functions))


def one(body, shape="2", functions="", **stored):
    return parsed(f"(float[{shape}] x) => (float[] y)", body, stored, functions)


def as_a_shape(body, **stored):
    """The value of `big` is needed at loading."""
    return one(f"{body} s = ReduceMax(big) y = Expand(x, s)", one=np.ones(1, np.int64), **stored)


def repeated(line, count, **stored):
    return one(" ".join(line.format(i=i, next=i + 1) for i in range(count)) + " y = Relu(x)", **stored)


def with_dims(*dims):
    model = one("y = Add(x, w)", w=np.ones(2, "f"))
    model.graph.initializer[0].dims[:] = dims
    return model


def with_empty_nodes(count):
    data = one("y = Relu(x)").SerializeToString()
    nodes = onnx.GraphProto.FromString(b"\x0a\x00" * count)
    return data + onnx.ModelProto(graph=nodes).SerializeToString()


IMAGE, ONES = "1, 1, 4, 4", np.ones(1 << 16, np.int64)
BOMBS = {
    "calls that double": (lambda: calls(40, 2), "past the limit of 1,000,000"),
    "deep calls": (lambda: calls(2000, 1), "past the limit of 64 levels"),
    "recursion": (lambda: one("y = local.F(x)", functions=function("F (a) => (b) { b = local.F(a) }")), "calls itself"),
    "rank": (lambda: one("y = Relu(x)", ", ".join("1" * 33)), "rank 33, past the limit of 32"),
    "rank of a result": (lambda: one("y = Reshape(x, s)", s=[2] + [1] * 99), "rank 100, past the limit of 32"),
    "elements": (lambda: one("y = Relu(x)", f"{HUGE}, {HUGE}"), r"limit of 2\^56 elements"),
    "elements of a result": (lambda: one("y = Tile(x, r)", r=[2**62]), r"limit of 2\^56 elements"),
    "dims that dwarf the data": (lambda: with_dims(HUGE, 2), "has 8 B of data, but float32"),
    "a long shape": (lambda: one("s = Expand(n, n) y = Reshape(x, s)", n=[10**7]), "past the limit of 4,096"),
    "a long attribute": (lambda: one(f"y = Transpose<perm={[0] * 5000}>(x)"), "past the limit of 4,096"),
    "ConstantOfShape": (
        lambda: as_a_shape("big = ConstantOfShape<value=int64[1] {1}>(n)", n=[HUGE]),
        "for constant folding",
    ),
    "Range": (lambda: as_a_shape("big = Range(one, n, one)", n=HUGE), "for constant folding"),
    "Expand": (lambda: as_a_shape("big = Expand(one, n)", n=[HUGE]), "for constant folding"),
    "Tile": (lambda: as_a_shape("big = Tile(one, n)", n=[HUGE]), "for constant folding"),
    "Pad": (lambda: as_a_shape("big = Pad(one, n)", n=[0, HUGE]), "for constant folding"),
    "a product": (
        lambda: as_a_shape("m = Expand(one, n) p = MatMul(m, m) big = Reshape(p, flat)", n=[4000] * 2, flat=[-1]),
        "constant folding has reached .* operations",
    ),
    "many sums": (lambda: repeated("c{next} = Add(c{i}, c{i})", 20_000, c0=ONES), "constant folding has reached"),
    "many ranges": (lambda: repeated("r{i} = Range(a, n, a)", 20_000, a=1, n=1 << 16), "constant folding has reached"),
    "many tables": (
        lambda: repeated('p{i} = Pad<mode="edge">(x, n)', 1000, n=[0, 1 << 20]),
        "constant folding has reached",
    ),
    "a reflection": (lambda: one('y = Pad<mode="reflect">(x, n)', n=[0, HUGE]), "table of .* limit of 4,194,304"),
    "Resize": (lambda: one("y = Resize(x, , s)", s=np.float32([1e12])), "table of"),
    "antialiasing": (
        lambda: one('y = Resize<mode="linear", antialias=1>(x, , , n)', str(HUGE), n=[1]),
        "table of",
    ),
    "OneHot": (lambda: one("y = OneHot(x, n, x)", n=HUGE), "table of"),
    "Trilu": (lambda: one("y = Trilu(x)", f"2, {HUGE}"), "table of"),
    "EyeLike": (lambda: one("y = EyeLike(x)", f"2, {HUGE}"), "table of"),
    "Hardmax": (lambda: one("y = Hardmax(x)", str(HUGE)), "table of"),
    "a kernel": (
        lambda: one('y = MaxPool<kernel_shape=[99999, 99999], auto_pad="SAME_UPPER">(x)', IMAGE),
        "past the limit of 64 times the image",
    ),
    "a stride": (lambda: one(f"y = Conv<strides=[1, {2**62}]>(x, x)", IMAGE), "limit of 2,147,483,648"),
    "LRN": (lambda: one(f"y = LRN<size={HUGE}>(x)", IMAGE), "limit of 4,096"),
    "time steps": (lambda: one("y = RNN(x, w, w)", f"{HUGE}, 1, 1", w=np.ones((1, 1, 1), "f")), "4,096"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_bomb_is_refused(name):
    make, cause = BOMBS[name]
    with pytest.raises(tg.TilegradError, match=cause):
        capped(load, make())


def test_a_file_of_too_many_nodes(tmp_path):
    (tmp_path / "net.onnx").write_bytes(with_empty_nodes(limits.MAX_NODES))
    with pytest.raises(tg.TilegradError, match="1,000,001 nodes"):
        capped(load, tmp_path / "net.onnx")


def test_a_file_that_is_too_large(tmp_path):
    with (tmp_path / "net.onnx").open("wb") as file:
        file.write(one("y = Relu(x)").SerializeToString())
        file.truncate(3 << 30)  # a hole, which takes no room
    with pytest.raises(tg.TilegradError, match="past the limit of 2 GiB"):
        capped(load, tmp_path / "net.onnx", mebibytes=64)


def test_the_primitives_count_as_nodes(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 50)
    with pytest.raises(tg.TilegradError, match=r"\(RNN\): .* past the limit of 50"):
        load(one("y = RNN(x, w, w)", "99, 1, 1", w=np.ones((1, 1, 1), "f")))


def stacked(kind, layers, steps):
    line = "s{i} = KIND(t{i}, w, w) t{next} = Squeeze(s{i}, axis)".replace("KIND", kind)
    body = " ".join(line.format(i=i, next=i + 1) for i in range(layers))
    weight = np.ones((1, {"RNN": 1, "GRU": 3, "LSTM": 4}[kind], 1), "f")
    return one(f"t0 = Relu(x) {body} y = Relu(t{layers})", f"{steps}, 1, 1", w=weight, axis=[1])


def test_many_long_layers_are_refused_before_they_are_unrolled():
    with pytest.raises(tg.TilegradError, match="past the limit of 1,000,000"):
        capped(load, stacked("LSTM", 20, 4096), seconds=5, mebibytes=128)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_counting_ahead_refuses_no_layers_that_fit(kind, monkeypatch):
    model = stacked(kind, 3, 40)
    count = len(tg.load_workload(model).nodes)
    monkeypatch.setattr(limits, "MAX_NODES", count + 30)  # the unused final states are made, then pruned
    assert len(tg.load_workload(model).nodes) == count


def moved_bytes(model):
    return tg.analyze(tg.load_workload(model), "a100").summary["offchip_bytes"]


def test_a_huge_constant_that_decides_no_shape_is_never_made():
    model = one("c = ConstantOfShape(n) y = Add(x, c)", "1", n=[HUGE])
    assert capped(moved_bytes, model, mebibytes=256) == pytest.approx(4 * HUGE, rel=1e-3)


def test_calls_share_their_functions_constants():
    model = calls(11, 2)
    leaf = onnx.parser.parse_function(function("F11 (a) => (b) { c = Constant<value=float[1] {0}>() b = Add(a, c) }"))
    leaf.node[0].attribute[0].t.CopyFrom(TensorProto(dims=[1 << 20, 1], data_type=1, raw_data=bytes(4 << 20)))
    model.functions.append(leaf)
    assert capped(load, model, mebibytes=256) == "net"
