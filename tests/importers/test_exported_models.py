"""One small network, written in the ways that tools export it, goes through the whole product."""

import os
import unicodedata

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import tilegrad as tg
from chips import chip
from onnx_models import function, parsed
from onnx_mutations import batch_for
from tilegrad.importers.onnx.schemas import NEWEST_OPSET

RNG = np.random.default_rng(0)
# Eighths, which 16 bits hold exactly.
X, U, B, V = (RNG.integers(-8, 9, shape).astype(np.float32) / 8 for shape in [(2, 4), (4, 5), (5,), (5, 3)])
TARGET, WEIGHTS = np.ones((2, 3), np.float32), {"u": U, "b": B, "v": V}
SIGNATURE = "(float[2, 4] x) => (float[2, 3] y)"
BODY = "p = MatMul(x, u) s = Add(p, b) h = Relu(s) y = MatMul(h, v)"
HIDDEN = np.maximum(X @ U + B, 0)
Y = HIDDEN @ V
TO_Y = 2 * (Y - TARGET) / Y.size  # of the mean squared error
TO_SUM = TO_Y @ V.T * (HIDDEN > 0)
GRADIENTS = [X.T @ TO_SUM, TO_SUM.sum(0), HIDDEN.T @ TO_Y]
CHIP = chip(cores=2, sram_bytes=1 << 10)


def network(body=BODY, signature=SIGNATURE, stored=WEIGHTS, **options):
    return parsed(signature, body, stored, **options)


def unsorted():
    return network("y = MatMul(h, v) h = Relu(s) p = MatMul(x, u) s = Add(p, b)")


def with_node_names(*names):
    model = network()
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    return model


def with_tensor_names(**names):
    model = network()
    for wires in [side for node in model.graph.node for side in (node.input, node.output)]:
        wires[:] = [names.get(name, name) for name in wires]
    for value in (*model.graph.initializer, *model.graph.output):
        value.name = names.get(value.name, value.name)
    return model


def latin_1_names():
    data = with_tensor_names(h="h@@", p="h@#").SerializeToString()
    return onnx.load_from_string(data.replace(b"h@@", b"h\xe9\xe9").replace(b"h@#", b"h\xe9\xe8"))


def listed_as_inputs(ir_version, opset, body=BODY):
    model = network(body, "(float[4, 5] u, float[5] b, float[2, 4] x, float[5, 3] v) => (float[2, 3] y)", opset=opset)
    model.ir_version = ir_version
    if ir_version < 3:
        model.ClearField("opset_import")
        for attribute in [attribute for node in model.graph.node for attribute in node.attribute]:
            attribute.ClearField("type")
    return model


def listed_twice():
    model = network()
    model.graph.initializer.append(numpy_helper.from_array(U, "u"))
    return model


def in_typed_fields():
    model = network(stored={})
    model.graph.initializer.extend(helper.make_tensor(name, 1, w.shape, w.ravel()) for name, w in WEIGHTS.items())
    return model


def widened(dtype):
    casts = " ".join(f"{name} = Cast<to=1>({name}16)" for name in WEIGHTS)
    return network(f"{casts} {BODY}", stored={f"{name}16": w.astype(dtype) for name, w in WEIGHTS.items()})


def constant_nodes():
    model = network(f"v = Identity(shared) {BODY}", stored={})
    for name, weight in {"u": U, "b": B, "shared": V}.items():
        model.graph.node.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(weight)))
    return model


OLD_BODY = "s = Gemm<broadcast=1>(x, u, b) h = Relu<consumed_inputs=[0]>(s) y = MatMul(h, v)"
LAYER = (
    "Layer <slope: float = 0.0> (x, u, b, unused) => (h, again, same) {{ {} again = Identity(h) same = Identity(x) }}"
)
LAYER = LAYER.format("p = MatMul(x, u) s = local.Sum(p, b) h = LeakyRelu<alpha: float = @slope>(s)")
FUNCTIONS = function(LAYER) + function("Sum (p, b) => (s) { s = Add<broadcast=1, axis=1>(p, b) }", opset=6)
EMPTY = {"none": np.zeros((2, 0), np.float32), "flat": np.zeros((0, 3), np.float32)}
VARIANTS = {
    "clean": network,
    "unsorted": unsorted,
    "one name for all nodes": lambda: with_node_names("n", "n", "n#2", "n"),
    "node names like ours": lambda: with_node_names("loss", "loss/grad", "", "Relu_2"),
    "results named like ours": lambda: with_tensor_names(p="target", s="loss_grad", h="u_grad", y="loss"),
    "results named like our state": lambda: with_tensor_names(p="learning_rate", s="step", h="loss_scale"),
    "results named like our parts": lambda: with_tensor_names(p="Add_1:add", s="u.master", h="u.first_moment"),
    "weights named like ours": lambda: with_tensor_names(u="step_grad", b="step", v="learning_rate"),
    "weights named like our loss": lambda: with_tensor_names(u="loss", b="loss_scale", v="loss_grad"),
    "a weight named like our seed": lambda: with_tensor_names(v="loss_grad"),
    "names that are not UTF-8": latin_1_names,
    "initializers as inputs": lambda: listed_as_inputs(9, 18),
    "IR 3 and opset 7": lambda: listed_as_inputs(3, 7),
    "IR 3 and opset 6": lambda: listed_as_inputs(3, 6, BODY.replace("Add", "Add<broadcast=1>")),
    "IR 1": lambda: listed_as_inputs(1, 1, OLD_BODY),
    "the newest opset": lambda: network(opset=NEWEST_OPSET),
    "a newer opset": lambda: network(opset=NEWEST_OPSET + 5),
    "an initializer listed twice": listed_twice,
    "typed fields": in_typed_fields,
    "fp16 weights": lambda: widened(np.float16),
    "bf16 weights": lambda: widened(ml_dtypes.bfloat16),
    "weights in Constant nodes": constant_nodes,
    "weights through nodes": lambda: network(
        f"u = Identity(shared) b = Squeeze(row) v = Identity(w) {BODY}", stored={"shared": U, "row": B[None], "w": V}
    ),
    "functions": lambda: network("h = local.Layer(x, u, b) y = MatMul(h, v)", functions=FUNCTIONS),
    "an empty part": lambda: network(
        BODY.replace("y = MatMul(h, v)", "j = Concat<axis=1>(none, h) y = MatMul(j, v)"),
        stored=WEIGHTS | {"none": EMPTY["none"]},
    ),
    "an empty product": lambda: network(
        BODY.replace("y =", "z =") + " e = Slice(h, zero, zero, one) n = MatMul(e, flat) y = Add(z, n)",
        stored=WEIGHTS | {"flat": EMPTY["flat"], "zero": [0], "one": [1]},
    ),
    "more outputs": lambda: network(signature="(float[2, 4] x) => (float[] y, float[] x, float[] y, float[] u)"),
    "unnamed dimensions": lambda: network(signature="(float[?, 4] x) => (float[?, ?] y)"),
    "a dimension of -1": lambda: network(signature="(float[-1, 4] x) => (float[-1, 3] y)"),
}


def require_sound(graph, batch, path):
    """It has a legal schedule, which computes what the interpreter does, and is saved without loss."""
    result = tg.analyze(graph, CHIP)
    assert tg.audit(result) == []
    assert tg.verify(result, batch).ok
    tg.save_onnx(graph, path)
    np.testing.assert_equal(tg.run(tg.load_workload(path), batch), tg.run(graph, batch))
    return result.summary


def require_the_network(graph, folder):
    np.testing.assert_array_equal(tg.run(graph, {"x": X})[graph.outputs[0]], Y)
    summary = tg.analyze(graph, CHIP).summary
    assert (summary["macs"], summary["parameters"]) == (2 * 4 * 5 + 2 * 5 * 3, 20 + 5 + 15)

    step, batch = tg.make_training(graph, "mse", tg.Adam()), {"x": X, "target": TARGET}
    mixed = tg.with_precision(step, "fp16")
    for trained, tolerance in [
        (step, 2**-8 if graph.tensors[graph.parameters[0]].dtype != "f" else 1e-6),
        (mixed, 2**-8),
    ]:
        trainer = tg.Trainer(trained, loss_scale=8 if trained is mixed else None)
        loss, gradients = trainer.gradients(batch)
        assert loss == pytest.approx(np.mean((Y - TARGET) ** 2), rel=tolerance)
        found = [gradients[name].astype("f") for name in graph.parameters if gradients[name].size]
        for gradient, expected in zip(found, GRADIENTS, strict=True):
            np.testing.assert_allclose(gradient.reshape(expected.shape), expected, atol=tolerance * abs(expected).max())
        trainer.step(batch)
    require_sound(mixed, batch, folder / "step.onnx")


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_is_the_same_network(variant, tmp_path):
    path = tmp_path / "net.onnx"
    path.write_bytes(VARIANTS[variant]().SerializeToString())
    require_the_network(tg.load_workload(path, {"x_0": 2} if "dimension" in variant else None), tmp_path)


def test_a_newer_opset_gives_a_note_and_refuses_what_is_new():
    assert f"Opset {NEWEST_OPSET + 1} is newer" in tg.load_workload(network(opset=NEWEST_OPSET + 1)).notes[0]
    assert tg.load_workload(network(opset=NEWEST_OPSET)).notes == ()
    with pytest.raises(tg.TilegradError, match="its input 1, 'b', is not supported"):
        tg.load_workload(network(BODY.replace("Relu(s)", "Relu(s, b)"), opset=999))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_model_wholly_in_16_bits(dtype, tmp_path):
    name, x = np.dtype(dtype).name, X.astype(dtype)
    stored = {key: weight.astype(dtype) for key, weight in WEIGHTS.items()}
    graph = tg.load_workload(network(signature=SIGNATURE.replace("float", name), stored=stored))
    y = tg.run(graph, {"x": x})["y"]
    assert y.dtype == dtype
    np.testing.assert_allclose(y.astype("f"), Y, atol=2**-7 * abs(Y).max())
    step, batch = tg.make_training(graph, "mse", tg.SGD(lr=0.1)), {"x": x, "target": TARGET.astype(dtype)}
    gradient = tg.Trainer(step).gradients(batch)[1]["v"]
    np.testing.assert_allclose(gradient.astype("f"), GRADIENTS[2], atol=2**-6 * abs(GRADIENTS[2]).max())
    require_sound(step, batch, tmp_path / "step.onnx")


def test_weights_that_are_inputs_are_costed_and_can_be_fed(tmp_path):
    signature = "(float[2, 4] x, float[4, 5] u, float[5] b, float[5, 3] v) => (float[2, 3] y)"
    graph = tg.load_workload(network(signature=signature, stored={}))
    np.testing.assert_array_equal(tg.run(graph, {"x": X, **WEIGHTS})["y"], Y)
    step = tg.make_training(graph, "mse", None)
    assert require_sound(step, {"x": X, "target": TARGET, **WEIGHTS}, tmp_path / "step.onnx")["parameters"] == 40
    np.testing.assert_allclose(tg.run(step, {"x": X, "target": TARGET, **WEIGHTS})["u_grad"], GRADIENTS[0], atol=1e-6)


def test_the_trainer_says_how_to_train_weights_that_are_inputs():
    model = network(signature="(float[2, 4] x, float[5, 3] v) => (float[2, 3] y)", stored={"u": U, "b": B})
    with pytest.raises(tg.TilegradError, match=r"no values for v: they are inputs .*initializer\.append"):
        tg.Trainer(tg.make_training(tg.load_workload(model), "mse"))
    model.graph.initializer.append(numpy_helper.from_array(V, "v"))
    gradients = tg.Trainer(tg.make_training(tg.load_workload(model), "mse")).gradients({"x": X, "target": TARGET})[1]
    np.testing.assert_allclose(gradients["v"], GRADIENTS[2], atol=1e-6)


def test_a_frozen_weight_named_like_a_gradient_is_not_scaled():
    step = tg.make_training(tg.load_workload(with_tensor_names(v="v_grad")), "mse", None, trainable="u")
    found = tg.run(tg.with_precision(step, "fp16"), {"x": X, "target": TARGET, "loss_scale": 8.0})
    np.testing.assert_allclose(found["u_grad"] / 8, GRADIENTS[0], atol=2**-8 * abs(GRADIENTS[0]).max())


def test_a_weight_named_like_the_random_counter():
    def losses(name):
        body = BODY.replace("y = MatMul(h, v)", f"d = Dropout<seed=1>(h, ratio, on) y = MatMul(d, {name})")
        model = network(body, stored={"u": U, "b": B, name: V, "ratio": np.float32(0.5), "on": True})
        step = tg.make_training(tg.load_workload(model), "mse", tg.SGD(lr=0), accumulate=2)
        assert tg.verify(tg.analyze(step, CHIP)).ok
        trainer = tg.Trainer(step)
        return [trainer.step({"x": X, "target": TARGET}) for _ in range(3)]

    found = losses("random_counter")
    assert found == losses("v")
    assert len(set(found)) > 1  # only the masks change


def with_statistics(body):
    stored = {"s": np.ones(4, "f"), "b": np.zeros(4, "f"), "zeros": np.zeros(4, np.float16)}
    body += " y, new_mean, new_variance = BatchNormalization<training_mode=1, momentum=0.5>(x, s, b, mean, variance)"
    return tg.make_training(tg.load_workload(network(body, "(float[2, 4] x) => (float[] y)", stored)), "mse", tg.SGD(0))


def test_running_statistics_behind_a_cast_or_an_identity_are_updated_apart():
    trainer = tg.Trainer(with_statistics("mean = Cast<to=1>(same) same = Identity(zeros) variance = Identity(s)"))
    trainer.step({"x": X, "target": X})
    np.testing.assert_allclose(trainer.parameters["mean"], X.mean(0) / 2)
    np.testing.assert_allclose(trainer.parameters["variance"], (1 + X.var(0)) / 2)
    np.testing.assert_array_equal(trainer.parameters["s"], 1)


def test_computed_running_statistics_are_left_alone():
    step = with_statistics("mean = Neg(b) variance = Abs(s)")
    assert any("never updated" in note for note in step.notes)
    expected = np.mean(((X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5) - X) ** 2)
    assert tg.Trainer(step).step({"x": X, "target": X}) == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
def test_an_old_clip_of_16_bits_with_the_bounds_of_32():
    model = network("y = Clip<min=0.0, max=3.4e38>(x)", "(float16[2, 4] x) => (float16[2, 4] y)", {}, opset=9)
    np.testing.assert_array_equal(tg.run(tg.load_workload(model), {"x": X})["y"], np.maximum(X, 0))


def test_a_computed_weight_trains_what_it_is_made_of():
    mask = (U > 0).astype("f")
    stored = {"fc.weight": U, "mask": mask, "b": B, "v": V}
    graph = tg.load_workload(network(f'u = Mul("fc.weight", mask) {BODY}', stored=stored))
    assert graph.parameters == ("fc.weight", "b", "v")
    gradients = tg.Trainer(tg.make_training(graph, "mse")).gradients({"x": X, "target": TARGET})[1]
    to_sum = 2 * (np.maximum(X @ (U * mask) + B, 0) @ V - TARGET) / Y.size @ V.T * (X @ (U * mask) + B > 0)
    np.testing.assert_allclose(gradients["fc.weight"], X.T @ to_sum * mask, atol=1e-6)


@pytest.mark.parametrize(
    ("signature", "body"),
    [
        ("(float[0, 4] x) => (float[] y)", BODY),
        ("(float[2, 0] x, float[2, 4] z) => (float[] y)", "j = Concat<axis=1>(x, z) y = MatMul(j, u)"),
        ("(float[0, 4] x) => (float[] y)", "p = MatMul(x, u) y = ReduceSum(p)"),
        ("(float[0, 4] x) => (float[] y, float[] x)", "y = Softmax(x)"),
        ("(float[2, 4] x) => (float[] x)", ""),
        ("(float[2, 4] x) => (float[] u)", ""),
    ],
)
def test_models_with_little_or_nothing_to_do(signature, body, tmp_path):
    model = network(body, signature)
    graph = tg.load_workload(model)
    batch = batch_for(graph)
    expected = ReferenceEvaluator(model).run(None, batch)
    for found, wanted in zip(tg.run(graph, batch).values(), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-6, strict=True)
    require_sound(graph, batch, tmp_path / "net.onnx")


IMAGE, PER_CHANNEL = RNG.standard_normal((2, 3, 3)).astype("f"), np.array([1, 2, 4], "f")
COLUMN = PER_CHANNEL[:, None]
NORMALIZED = (IMAGE - IMAGE.mean((0, 2), keepdims=True)) / IMAGE.std((0, 2), keepdims=True)


@pytest.mark.parametrize(
    ("opset", "body", "expected"),
    [
        (6, "y = Sub<broadcast=1, axis=1>(x, c)", IMAGE - COLUMN),
        (6, "y = Div<broadcast=1>(x, c)", IMAGE / PER_CHANNEL),
        (6, "y = Greater<broadcast=1, axis=1>(x, c)", IMAGE > COLUMN),
        (6, "y = PRelu(x, c)", np.where(IMAGE > 0, IMAGE, IMAGE * COLUMN)),
        (7, "y = PRelu(x, c)", np.where(IMAGE > 0, IMAGE, IMAGE * PER_CHANNEL)),
        (6, "y = BatchNormalization<is_test=1, epsilon=0.0>(x, c, c, c, c)", (IMAGE - COLUMN) * COLUMN**0.5 + COLUMN),
        (6, "y = BatchNormalization<is_test=0, epsilon=0.0>(x, c, c, m, v)", NORMALIZED * COLUMN + COLUMN),
        (6, "y = Dropout<is_test=1, ratio=0.5>(x)", IMAGE),
        (6, "y = Clip<min=-0.5, max=0.5>(x)", IMAGE.clip(-0.5, 0.5)),
        (6, "y = Softmax(x)", np.exp(IMAGE) / np.exp(IMAGE).sum((1, 2), keepdims=True)),
        (3, "y = Concat(x, x)", np.concatenate([IMAGE, IMAGE], 1)),
        (4, "y = Reshape<shape=[0, -1]>(x)", IMAGE.reshape(2, 9)),
    ],
)
def test_old_opsets_keep_their_meaning(opset, body, expected):
    model = parsed("(float[2, 3, 3] x) => (float[] y)", body, dict.fromkeys("cmv", PER_CHANNEL), opset=opset)
    np.testing.assert_allclose(tg.run(tg.load_workload(model), {"x": IMAGE})["y"], expected, atol=1e-5)


def test_dropout_of_opset_6_can_be_in_training():
    model = parsed("(float[64] x) => (float[] y)", "y = Dropout<is_test=0, ratio=0.75>(x)", opset=6)
    assert set(tg.run(tg.load_workload(model), {"x": np.ones(64, "f")})["y"]) == {0, 4}


def test_a_function_takes_attributes_and_may_return_its_input():
    leaky = function("Leaky <slope: float = 0.5> (a) => (b, a, b) { b = LeakyRelu<alpha: float = @slope>(a) }")
    unused = function("Unused (a) => (b) { b = If<then_branch = g () => (float r) { r = Relu(a) }>(a) }")
    body = "p, q, r = local.Leaky(x) s = local.Leaky<slope=0.25>(x)"
    model = parsed("(float x) => (float p, float q, float r, float s)", body, functions=leaky + unused)
    assert tg.run(tg.load_workload(model), {"x": -8.0}) == {"p": -4, "q": -8, "r": -4, "s": -2}


def saved_with_data(folder, location="poids à.bin", **entries):
    """The weights lie in one file, out of order and apart. Only the last has a length."""
    folder.mkdir(parents=True, exist_ok=True)
    model, data = network(), b""
    for tensor in reversed(model.graph.initializer):
        data += b"\xff" * 7
        described = {"location": location, "offset": len(data)} | ({"length": 80} if tensor.name == "u" else {})
        for key, value in (described | entries).items():
            tensor.external_data.add(key=key, value=str(value))
        data += tensor.raw_data
        tensor.ClearField("raw_data")
        tensor.data_location = TensorProto.EXTERNAL
    (folder / "poids à.bin").write_bytes(data)
    (folder / "mon réseau.onnx").write_bytes(model.SerializeToString())
    return folder / "mon réseau.onnx", folder / "poids à.bin"


def test_external_data_is_found_after_a_change_of_directory(tmp_path, monkeypatch):
    path, _ = saved_with_data(tmp_path / "modèle un")
    monkeypatch.chdir(tmp_path)
    graph = tg.load_workload(os.path.relpath(path))
    monkeypatch.chdir(tmp_path.parent)
    require_the_network(graph, tmp_path)


def hugging_face_cache(path, data):
    blobs = path.parent.parent / "blobs"
    blobs.mkdir()
    for number, file in enumerate([path, data]):
        file.rename(blobs / str(number))
        file.symlink_to(f"../blobs/{number}")
    return path


def link_to_the_model(path, data):
    (link := path.parent.parent / "link.onnx").symlink_to(path)
    return link


def in_a_subfolder(path, data):
    (data.parent / "sub").mkdir()
    saved_with_data(path.parent, "sub\\w")[1].rename(data.parent / "sub" / "w")
    return path


def from_macos(path, data):
    data.rename(data.with_name(unicodedata.normalize("NFD", data.name)))
    path.with_name(f"._{path.name}").write_bytes(b"\0\5")
    return path.parent


@pytest.mark.parametrize("arrange", [hugging_face_cache, link_to_the_model, in_a_subfolder, from_macos])
def test_where_external_data_may_be(arrange, tmp_path):
    graph = tg.load_workload(arrange(*saved_with_data(tmp_path / "model")))
    np.testing.assert_array_equal(tg.run(graph, {"x": X})["y"], Y)


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("location", ["../w", "..\\w", "a/../../w", "{root}/w", "C:\\w", "link", "up/w", "w\0"])
def test_external_data_stays_in_the_folder(location, is_cached, tmp_path):
    path, data = saved_with_data(tmp_path / "model", location.format(root=tmp_path))
    (tmp_path / "w").write_bytes(data.read_bytes())
    path.with_name("link").symlink_to(tmp_path / "w")
    path.with_name("up").symlink_to(tmp_path)
    with pytest.raises(tg.TilegradError, match="outside the model's folder"):
        tg.load_workload(hugging_face_cache(path, data) if is_cached else path)


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.mark.parametrize(
    ("lose", "cause"),
    [
        (lambda data: data.unlink(), "poids à.bin is missing"),
        (lambda data: data.write_bytes(LFS_POINTER), "poids à.bin is a Git LFS pointer"),
        (lambda data: data.unlink() or data.symlink_to(data), "poids à.bin is missing"),
    ],
)
def test_absent_data_is_costed_and_named_when_something_runs(lose, cause, tmp_path):
    path, data = saved_with_data(tmp_path)
    whole = tg.analyze(tg.make_training(tg.load_workload(path), "mse"), CHIP)
    lose(data)
    graph = tg.load_workload(path)
    step, batch = tg.make_training(graph, "mse"), {"x": X, "target": TARGET}
    assert cause in graph.notes[0]
    assert dict(tg.analyze(step, CHIP).summary) == dict(whole.summary)
    with pytest.raises(tg.TilegradError, match=cause):
        tg.run(graph, {"x": X})
    for trained in (step, tg.with_precision(step, "bf16")):
        with pytest.raises(tg.TilegradError, match=cause):
            tg.Trainer(trained).step(batch)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"offset": 150}, "truncated at 181 B, and 'u' ends at 230 B"),
        ({"offset": -1}, "offset '-1', which is no number of bytes"),
        ({"length": "1e3"}, "length '1e3', which is no number of bytes"),
        ({"length": 12}, r"'u' has 12 B of data, but float32\[4, 5\] takes 80 B"),
    ],
)
def test_external_data_that_does_not_fit(entries, cause, tmp_path):
    with pytest.raises(tg.TilegradError, match=cause):
        tg.load_workload(saved_with_data(tmp_path, **entries)[0])


def test_data_that_changes_after_loading_is_not_mixed_in(tmp_path):
    path, data = saved_with_data(tmp_path)
    graph = tg.load_workload(path)
    data.write_bytes(bytes(data.stat().st_size))
    os.utime(data, (1, 1))
    with pytest.raises(tg.TilegradError, match="has changed since its model was loaded"):
        tg.run(graph, {"x": X})


def test_an_absent_shape_names_its_file(tmp_path):
    model = parsed("(float[6] x) => (float[] y)", "y = Reshape(x, shape)", {"shape": [2, 3]})
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, location="net.data", size_threshold=0)
    (tmp_path / "net.data").unlink()
    with pytest.raises(tg.TilegradError, match=r"'shape' decides a shape, but the data file .*net.data is missing"):
        tg.load_workload(tmp_path / "net.onnx")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (None, "no such file"),
        (LFS_POINTER, "git lfs pull"),
        (network().SerializeToString()[:90], "truncated"),
        (b"PK\x03\x04\0\0archive/data.pkl", "zip archive, such as PyTorch"),
        (b"\x80\x02cpathlib\nPath\n", "Python pickle"),
        (b'\x08\x01\0\0\0\0\0\0{"fc.weight":', "safetensors"),
        (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        (b"<!DOCTYPE html>", "web page"),
        (onnx.printer.to_text(network()).encode(), "a text file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_something_else(content, cause, tmp_path):
    path = tmp_path / "net.onnx"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(tg.TilegradError, match=f"net.onnx: .*{cause}"):
        tg.load_workload(path)
