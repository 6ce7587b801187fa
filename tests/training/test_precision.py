"""`with_precision`: types, numbers and costs of mixed-precision steps."""

import dataclasses
import json
import pickle

import numpy as np
import onnx.parser
import pytest

import tilegrad as tg
from checkout import shared
from tilegrad.cli import main
from tilegrad.graph import Phase, Role
from tilegrad.ops import OPERATORS, Family
from tilegrad.tiler.node_shapes import node_shape
from tilegrad.training import unroll_micro_batches

OPTIMIZERS = [tg.SGD(lr=0.1), tg.SGD(lr=0.1, momentum=0.9, dampening=0.1), tg.Adam(), tg.AdamW(), tg.LAMB()]
RANDOM = np.random.default_rng(0)
WEIGHT, X, TARGET = (RANDOM.normal(size=shape).astype("float32") for shape in ((3, 4), (2, 3), (2, 4)))
BATCH = {"x": X, "target": TARGET}


def model(body="[fc] y = MatMul(x, w)", inputs="", kind="float", **constants):
    proto = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> net ({kind}[n, 3] x {inputs}) => ({kind}[n, 4] y) {{ {body} }}'
    )
    for name, value in {"w": WEIGHT, **constants}.items():
        array = np.asarray(value, "float32" if kind == "float" else kind)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return tg.load_workload(proto, dims={"n": 2})


def linear_step(optimizer=OPTIMIZERS[0], **options):
    return tg.make_training(model(), "mse", optimizer, **options)


def half(array):
    return np.asarray(array, "float32").astype("float16").astype("float32")


def new_state(step, batch):
    results = tg.run(step, batch, step.updates.values())
    return {state: results[new] for state, new in step.updates.items()}


def test_a_layer_matches_the_computation_written_out():
    step = tg.with_precision(linear_step(), "fp16")
    error = half(half(X) @ half(WEIGHT)) - TARGET
    gradient = half(half(X).T @ half(2 * error / 8 * 128))
    fed = BATCH | {step.loss_scale: 128.0}
    results, state = tg.run(step, fed, [step.gradients["w"]]), new_state(step, fed)
    assert results["loss"].dtype == "float32"
    assert results["loss"] == pytest.approx(np.mean(error**2), rel=1e-6)
    np.testing.assert_array_equal(results[step.gradients["w"]], gradient)
    np.testing.assert_allclose(state[step.masters["w"]], WEIGHT - 0.1 * gradient / 128, rtol=1e-6)
    np.testing.assert_array_equal(state["w"], state[step.masters["w"]].astype("float16"))


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_every_optimizer_follows_fp32_and_an_overflow_changes_nothing(optimizer):
    full = linear_step(optimizer, clip_norm=0.5)
    step = tg.with_precision(full, "fp16")
    moved = new_state(step, BATCH | {step.loss_scale: 1024.0})[step.masters["w"]] - WEIGHT
    np.testing.assert_allclose(moved, new_state(full, BATCH)["w"] - WEIGHT, rtol=2e-2)
    for batch in (BATCH | {step.loss_scale: 1e9}, BATCH | {"target": TARGET * np.nan}):
        assert not tg.run(step, batch, [step.finite])[step.finite]
        for name, value in new_state(step, batch).items():
            np.testing.assert_array_equal(value, step.value(name))
    assert {t.dtype.name for t in step.tensors.values() if t.role is Role.STATE} <= {"float32", "int64"}
    assert {node.phase for node in step.nodes if step.masters["w"] in node.inputs} == {Phase.OPTIMIZER}


def test_the_update_has_few_nodes_and_the_norm_shares_no_unscaled_gradient():
    def update(step):
        return [node.op_type for node in step.nodes if node.phase is Phase.OPTIMIZER and "/w" in node.source]

    assert update(tg.with_precision(linear_step(tg.Adam()), "bf16"))[-3:] == ["Unscale", "Adam", "Cast"]
    assert update(tg.with_precision(linear_step(tg.Adam()), "bf16", loss_scaling=False)) == ["Adam", "Cast"]
    assert update(tg.with_precision(linear_step(clip_norm=1), "fp16")).count("Unscale") == 2


@pytest.mark.parametrize("case", ["cnn", "bert_tiny", "gpt2_tiny", "mlp_mse_2fc"])
@pytest.mark.parametrize("route", ["ours", "imported"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 2**-7), ("bf16", 2**-4)])
def test_gradients_are_close_to_onnx_runtimes(case, route, precision, tolerance):
    """The tolerance is 16 roundings of the format."""
    folder = shared(f"corpus/{case}")
    golden = np.load(folder / "golden.npz")
    batch = {key.removeprefix("input/"): golden[key] for key in golden if key.startswith("input/")}
    if route == "ours":
        step = tg.make_training(
            tg.load_workload(folder / "forward.onnx"), "cross_entropy" if "labels" in batch else "mse"
        )
    else:
        step = tg.load_workload(folder)
    step = tg.with_precision(step, precision)
    results = tg.run(step, batch | {step.loss_scale: 256.0}, step.gradients.values())
    ours = np.concatenate([results[name].astype("float64").ravel() / 256 for name in step.gradients.values()])
    theirs = np.concatenate([golden[f"grad/{name}"].ravel() for name in step.gradients])
    assert np.linalg.norm(ours - theirs) < tolerance * np.linalg.norm(theirs)
    assert results[step.loss].dtype == "float32"
    assert {results[name].itemsize for name in step.gradients.values()} == {2}
    for name, value in new_state(step, batch | {step.loss_scale: np.inf}).items():
        if step.tensors[name].role is not Role.FROZEN:
            np.testing.assert_array_equal(value, step.value(name))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_fully_masked_row_stays_finite(precision):
    body = "s = MatMul(x, w) bias = Mul(hidden, lowest) masked = Add(s, bias) y = Softmax(masked)"
    graph = model(body, ", float[n, 4] hidden", lowest=np.finfo("float32").min)
    batch = {"x": X, "hidden": np.array([[1, 1, 1, 1], [0, 1, 1, 1]], "float32")}
    result = tg.run(tg.with_precision(graph, precision), batch)["y"]
    np.testing.assert_array_equal(result.astype("float32"), [[0.25] * 4, [1, 0, 0, 0]])


@pytest.mark.parametrize("size", [0, 1e-4, 1e3])
def test_a_written_out_norm_keeps_its_range_and_its_epsilon(size):
    body = """h = MatMul(x, w) squares = Mul(h, h) mean = ReduceMean<axes=[1]>(squares)
        shifted = Add(mean, epsilon) root = Sqrt(shifted) y = Div(h, root)"""
    graph, hidden = model(body, epsilon=1e-12), X * size @ WEIGHT
    result = tg.run(tg.with_precision(graph, "fp16"), {"x": X * size})["y"]
    assert result.dtype == "float16"
    np.testing.assert_allclose(result, hidden / np.sqrt((hidden**2).mean(1, keepdims=True) + 1e-12), atol=1e-2)


def test_a_model_exported_in_fp16_gets_masters():
    full = tg.make_training(model(kind="float16"), "mse", tg.SGD(lr=1e-5))
    step = tg.with_precision(full, "fp16")
    state = new_state(step, BATCH)
    assert (state[step.masters["w"]] != half(WEIGHT)).any()
    np.testing.assert_array_equal(state["w"], half(WEIGHT))
    assert tg.with_precision(full, "fp32").tensors["w"].dtype == "float32"


def test_it_converts_from_the_original_and_rebinds_dimensions():
    step = tg.with_precision(linear_step(), "bf16")
    for known in (step, pickle.loads(pickle.dumps(step)), unroll_micro_batches(step)):
        np.testing.assert_array_equal(tg.with_precision(known, "fp32").value("w"), WEIGHT)
        np.testing.assert_array_equal(tg.with_precision(known, "fp16").value("w"), half(WEIGHT))
    assert tg.run(step, {"x": X[:1], "target": TARGET[:1]}, ["y"])["y"].dtype.name == "bfloat16"
    changed = dataclasses.replace(step, values={**step.values, step.masters["w"]: WEIGHT * 2})
    np.testing.assert_array_equal(tg.with_precision(changed, "fp32").value("w"), WEIGHT * 2)
    assert tg.run(tg.evaluation_graph(step), {"x": X})["y"].dtype.name == "bfloat16"


@pytest.mark.parametrize("precision", ["fp16", "bf16", "tf32", "int8"])
def test_it_survives_saving(precision, tmp_path):
    step = tg.with_precision(linear_step(tg.AdamW()), precision)
    tg.save_onnx(step, tmp_path / "step.onnx")
    loaded = tg.load_workload(tmp_path / "step.onnx")
    for field in ("precision", "masters", "loss_scale", "finite", "nodes", "tensors"):
        assert getattr(loaded, field) == getattr(step, field)
    if step.masters:
        np.testing.assert_equal(new_state(loaded, BATCH), new_state(step, BATCH))
    assert tg.with_precision(loaded, precision).nodes == step.nodes
    with pytest.raises(tg.TilegradError, match="Load the original model"):
        tg.with_precision(loaded, "fp32")


def test_micro_batches_accumulate_in_fp32():
    step = unroll_micro_batches(tg.with_precision(linear_step(accumulate=3), "fp16"))
    means = [step.tensors[node.outputs[0]].dtype.name for node in step.nodes if node.op_type == "Accumulate"]
    assert sorted(means) == ["float16", "float32", "float32", "float32"]  # the finished gradient is half again
    batch = {f"{name}@{index}": value for name, value in BATCH.items() for index in range(3)}
    np.testing.assert_allclose(new_state(step, batch)["w.master"], new_state(linear_step(), BATCH)["w"], atol=1e-3)


@pytest.mark.parametrize("policy", [{"MatMul": "fp32", "last": "half"}, {"fir*": "fp32"}])
def test_a_policy_covers_a_node_and_its_gradient(policy):
    graph = model("[first] h = MatMul(x, w) [last] y = MatMul(h, v)", v=np.eye(4))
    step = tg.with_precision(tg.make_training(graph, "mse"), "fp16", policy)
    products = [node for node in step.nodes if OPERATORS[node.op].family is Family.PRODUCT]
    costed = {node.source: node_shape(node, step.tensors).data_type for node in products}
    assert costed == {"first": "fp32", "first/grad": "fp32", "last": "fp16", "last/grad": "fp16"}
    assert [node.inputs for node in step.nodes if node.op_type == "Cast" and node.phase is Phase.FORWARD] == [("h",)]
    np.testing.assert_allclose(tg.run(step, BATCH, ["h"])["h"], half(X) @ half(WEIGHT), rtol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("fp61",), "not known"),
        (("fp16", {"MatMull": "fp32"}), "Did you mean 'MatMul'"),
        (("fp16", {"fc": "fp64"}), "not known"),
        (("fp16", {"fc": "bf16"}), "one half type"),
        (("fp16", ["fc"]), "Give a dictionary"),
        (("int8", {"fc": "fp32"}), "applies to 'fp16' and 'bf16'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(tg.TilegradError, match=message):
        tg.with_precision(linear_step(), *arguments)


def test_precision_comes_after_the_step_is_made():
    with pytest.raises(tg.TilegradError, match="Call make_training first"):
        tg.make_training(tg.with_precision(model(), "fp16"), "mse")


@pytest.mark.parametrize(("precision", "size_bytes"), [("tf32", 4), ("int8", 1)])
def test_formats_for_costing_only(precision, size_bytes):
    step = tg.with_precision(linear_step(tg.Adam()), precision)
    assert node_shape(step.nodes[0], step.tensors).data_type == precision
    assert step.tensors["w.first_moment"].size_bytes == 12 * size_bytes
    assert not step.masters
    for call in (lambda: tg.run(step, BATCH), lambda: tg.Trainer(step)):
        with pytest.raises(tg.TilegradError, match=precision):
            call()


def test_a_half_step_saves_less_and_shows_its_masters():
    config = {"layers": 2, "hidden": 64, "heads": 2, "ffn": 128, "vocab": 100}
    recipe, chip = {"model": "bert", "config": config, "dims": {"batch": 2, "seq": 32}}, tg.load_accelerator("edge_npu")
    full, mixed = (tg.analyze(tg.load_workload(recipe | {"precision": name}), chip) for name in ("fp32", "fp16"))
    assert mixed.summary["saved_for_backward_bytes"] <= 0.6 * full.summary["saved_for_backward_bytes"]
    assert mixed.summary["macs"] == full.summary["macs"]
    assert {"Cast", "Unscale", "AllFinite"} <= set(mixed.operators.op_type)
    assert "master weight" in {trace.name for trace in mixed.memory_plot().data}
    assert tg.audit(mixed) == []


def test_the_command_line_takes_a_precision(capsys):
    saved_bytes = []
    for precision in ("fp32", "int8"):
        assert main(["analyze", "mlp", "--hardware", "edge_npu", "--precision", precision, "--json"]) == 0
        saved_bytes.append(json.loads(capsys.readouterr().out)["saved_for_backward_bytes"])
    assert saved_bytes[1] < saved_bytes[0] / 3
