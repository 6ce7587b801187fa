"""A damaged model gives a result or a `TilegradError`. `TILEGRAD_FUZZ` multiplies the rounds."""

import os
import re
import shutil
from collections import Counter

import numpy as np
import onnx
import pytest

import tilegrad as tg
from capped import capped
from checkout import ROOT, shared
from onnx_models import function, parsed
from onnx_mutations import batch_for, generator, mutated, mutated_bytes, seed_of, stages_passed
from onnx_suite import cases

SCALE = int(os.environ.get("TILEGRAD_FUZZ", 1))
DATA = ROOT / "tests/data"
STORED = {
    "w": np.ones((2, 2, 3, 3), "f"),
    "m": np.ones((4, 4), "f"),
    "two": np.ones(2, "f"),
    "four": np.ones(4, "f"),
    "cell": np.ones((1, 12, 4), "f"),
    "scales": np.float32([1, 1, 2, 0.5]),
    "shape": [2, 4, 4],
    "pads": [0, 0, 1, 0, 0, 0, 2, 1],
    "rows": [0, 3],
    "one": [1],
    "three": [3],
}
BODIES = [
    "c = Conv<pads=[1, 1, 1, 1], strides=[2, 1]>(x, w, two) y = BatchNormalization(c, two, two, two, two)",
    "c = ConvTranspose<strides=[2, 2]>(x, w) y = MaxPool<kernel_shape=[2, 2], ceil_mode=1>(c)",
    'p = Pad<mode="reflect">(x, pads) r = Resize<mode="linear">(p, , scales) y = AveragePool<kernel_shape=[2, 1]>(r)',
    "h = MatMul(x, m) n = LayerNormalization<axis=-1>(h, four, four) y = Softmax<axis=2>(n)",
    "r = Reshape(x, shape) t = Transpose<perm=[1, 0, 2]>(r) y = GRU<hidden_size=4>(t, cell, cell)",
    "g = Gather<axis=2>(x, rows) s = Slice(g, one, three, three) y = Concat<axis=3>(s, g)",
    "a, b = Split<axis=1, num_outputs=2>(x) s = Shape(x) e = Expand(a, s) y = ReduceMean<keepdims=0>(e, one)",
    'e = Einsum<equation="nchw,wk->nchk">(x, m) v, i = TopK<axis=2>(e, three) y = local.Leaky<slope=0.5>(v)',
]
LEAKY = function("Leaky <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }")


def seed(body):
    stored = {name: value for name, value in STORED.items() if re.search(rf", {name}\b", body)}
    return parsed("(float[1, 2, 4, 4] x) => (float[] y)", body, stored, LEAKY if "local" in body else "")


def seeds():
    return list(map(seed, BODIES))


def fuzz_models(models, folder, rounds):
    passed, path = Counter(), folder / "net.onnx"
    for number in range(rounds):
        rng, model = generator("model", number), models[number % len(models)]
        data = (
            mutated(model, rng).SerializeToString()
            if rng.randrange(3)
            else mutated_bytes(model.SerializeToString(), rng)
        )
        path.write_bytes(data)
        passed.update(stages_passed(path, analyze=number % 5 == 0))
    return passed


def fuzz_folder(folder, rounds):
    """Damages one of the folder's files at a time."""
    files, passed = sorted([*folder.glob("*_model.onnx"), *folder.glob("checkpoint"), *folder.glob("step*")]), Counter()
    for number in range(rounds):
        rng, path = generator("folder", number), files[number % len(files)]
        original = path.read_bytes()
        if path.suffix == ".onnx" and number % 2:
            path.write_bytes(mutated(onnx.load_from_string(original), rng).SerializeToString())
        else:
            path.write_bytes(mutated_bytes(original, rng))
        passed.update(stages_passed(folder, analyze=number % 5 == 0))
        path.write_bytes(original)
    return passed


def test_the_seeds_are_sound():
    assert [stages_passed(model, analyze=False) for model in seeds()] == [["load", "run", "train"]] * len(BODIES)


def test_damaged_models(tmp_path):
    passed = capped(fuzz_models, seeds(), tmp_path, 48 * SCALE, seconds=30 * SCALE)
    assert 0 < passed["train"] <= passed["load"] < 48 * SCALE


def test_damaged_nodes_of_every_operator(tmp_path):
    single = [case for case in cases()[1] if len(case.model.graph.node) == 1]
    models = [seed_of(case) for case in {case.model.graph.node[0].op_type: case for case in single}.values()]
    rounds = len(models) * SCALE
    assert 0 < capped(fuzz_models, models, tmp_path, rounds, seconds=30 * SCALE)["load"] < rounds


def test_damaged_training_folders(tmp_path):
    folder = shutil.copytree(DATA / "mixer_opset12", tmp_path / "run")
    assert 0 < capped(fuzz_folder, folder, 9 * SCALE, seconds=30 * SCALE)["load"] < 9 * SCALE


def test_damaged_saved_steps(tmp_path):
    tg.save_onnx(tg.make_training(tg.load_workload(seeds()[3]), "mse", tg.SGD()), tmp_path / "step.onnx")
    assert capped(fuzz_folder, tmp_path, 40 * SCALE, seconds=30 * SCALE)["load"] < 40 * SCALE


def test_an_optimizer_with_impossible_settings(tmp_path):
    original = shared("corpus/mlp_adamw_decay_clip")
    shutil.copyfile(original / "training_model.onnx", tmp_path / "training_model.onnx")
    model = onnx.load(original / "optimizer_model.onnx")
    model.graph.node[-1].attribute.append(onnx.helper.make_attribute("beta", 3.0))
    onnx.save(model, tmp_path / "optimizer_model.onnx")
    with pytest.raises(tg.TilegradError, match="beta=3 must be from 0 to below 1"):
        tg.load_workload(tmp_path)


@pytest.mark.parametrize(
    ("inputs", "body", "cause"),
    [
        ("float[2] x", "y = Mod(x)", "it has 1 inputs, but the operator takes at least 2"),
        ("float[2] x", "y = Relu(x, x)", "it has 2 inputs, but the operator takes at most 1"),
        ("float[2] x", 'y = LeakyRelu<alpha="a">(x)', "'alpha' is text, but must be a number"),
        ("float[2] x", "y = Softmax<axis=0.5>(x)", "'axis' is a number, but must be a whole number"),
        ("float[2] x", "y = com.microsoft.QuickGelu<alpha=[1]>(x)", "'alpha' is a list"),
        ("float[2] x", "y = Elu<alpha: float = @a>(x)", "refers to a function that it is not in"),
        ("float[2] x", "y = Gather(x, x)", "'x' has the data type float32, but must be integer"),
        ("bool[2] x", "y = Neg(x)", "'x' has the data type bool"),
        ("float[2, 1] x, float[2, 3] z", "y = com.microsoft.SoftmaxGrad(x, z)", r"a gradient of \[2, 1\]"),
        ("float[3] x, float z", "y = com.microsoft.GeluGrad(x, z)", r"a gradient of \[3\]"),
        ("int64 i, float x", "s = Constant<value_ints=[3, 2]>() y = com.microsoft.GatherGrad(s, i, x)", "this gather"),
        ("float[2, 1] d, float[2, 3] x, float[3] c", "y = BatchNormalizationGrad(d, x, c, c, c)", "a gradient of"),
        ("float[1, 1, 2] x", "y = MaxPoolGrad<kernel_shape=[1]>(x, x)", "indices are float32"),
        ("float[1, 1, 2] x, float[1, 1, 0] w", "y = ConvTranspose(x, w)", r"a weight of \[1, 1, 0\]"),
        ("int8[2] x", "y = com.microsoft.QuickGeluGrad<alpha=1000>(x, x)", "not computed on int8"),
        ("int64[2] x", "y = com.microsoft.BiasFastGeluGrad_dX(x, x)", "not computed on int64"),
    ],
)
def test_a_malformed_node_is_refused_by_name(inputs, body, cause):
    with pytest.raises(tg.TilegradError, match=cause):
        run_once(tg.load_workload(parsed(f"({inputs}) => (float[] y)", body)))


def run_once(graph):
    tg.run(graph, batch_for(graph))
