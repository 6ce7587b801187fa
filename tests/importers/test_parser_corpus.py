"""Files that PyTorch, ONNX Runtime and Stream made, against the figures that those tools give."""

import functools
import json
import pickle
import random
import shutil
from collections import Counter

import numpy as np
import pytest

from checkout import ROOT, shared
from mac_counts import macs
from tilegrad import TilegradError
from tilegrad.graph import Phase, Role
from tilegrad.importers import UnboundDimensionsError, load_onnx
from tilegrad.importers.onnxruntime.checkpoint import read_checkpoint

WITH_CHECKPOINTS = [
    *("mlp_mse_1fc", "mlp_mse_2fc", "mlp_sgd", "mlp_adamw_decay_clip", "cnn", "cnn_nobn", "conv1d", "dynamic_batch"),
    *("gpt2_tiny", "gpt2_tiny_dynamic", "gpt2_lora", "bert_tiny", "shape_ops", "shape_ops_graph_only"),
]
FORWARD_ONLY = [
    "shape_ops_all",
    "dynamo_cnn",
    "dynamo_cnn_unoptimized",
    "dynamo_llama",
    "dynamo_llama_opset23",
    "dynamo_vit",
]
FULL_SIZE = ["full_resnet18", "full_gpt2_124m", "full_bert_base", "full_bert_base_dropout", "full_bert_large"]


def case(name):
    return json.loads(shared(f"corpus/{name}/case.json").read_text())


def load(relative, sizes=None):
    """Bind each symbolic dimension to its entry in `sizes`, or else to 3."""
    try:
        return load_onnx(shared(f"corpus/{relative}"))
    except UnboundDimensionsError as error:
        return load_onnx(shared(f"corpus/{relative}"), {name: (sizes or {}).get(name, 3) for name in error.names})


@functools.cache
def stream(name):
    return load_onnx(shared(f"third_party/stream/workloads/{name}.onnx"))


@pytest.mark.parametrize(
    ("name", "nodes", "forward_macs", "step_macs", "trainable", "dead"),
    [
        ("resnet18_full_training", (49, 251, 315), 2_221_690_880, 6_657_994_752, 11_164_352, 33),
        ("resnet18_lora_training", (129, 441, 600), 2_376_454_144, 4_899_708_928, 286_424, 0),
        ("gpt2like_training", (139, 213, 90), 3_309_305_856, 9_927_917_568, 4_636_672, 17),
    ],
)
def test_streams_training_graphs(name, nodes, forward_macs, step_macs, trainable, dead):
    graph = stream(name)
    counts = Counter({node.source: node.phase for node in graph.nodes}.values())
    assert len(graph.removed) == dead
    assert (counts[Phase.FORWARD], counts[Phase.BACKWARD] + dead, counts[Phase.OPTIMIZER]) == nodes
    assert (macs(graph, [Phase.FORWARD]), macs(graph)) == (forward_macs, step_macs)
    assert graph.count(graph.trainable) == trainable
    moments = {state: new for state, new in graph.updates.items() if graph.tensors[state].role is Role.STATE}
    assert graph.count(tuple(moments)) == 2 * trainable
    for state, new in moments.items():
        assert new == state.replace("_first_moment", "9").replace("_second_moment", "5")
        assert graph.tensors[new].role is Role.STATE
    assert (graph.loss, graph.learning_rate) == (None, "learning_rate")


def test_what_is_odd_in_streams_graphs_is_noted():
    resnet, gpt = stream("resnet18_full_training"), stream("gpt2like_training")
    assert resnet.inputs == ("input.1", "labels", "transpose1_output1_/conv1/Conv_Grad/ConvGrad_0")
    assert all(resnet.updates[name] == f"{name}_optimizer_end" for name in resnet.trainable)
    assert resnet.tensors["onnx::Conv_199"].role is Role.FROZEN
    assert sum("(ConvTranspose)" in note for note in resnet.notes) == 6
    assert gpt.inputs == ("input", "labels")
    assert "/pos_encoder/Add_output_0_optimizer_end" in set(gpt.outputs) - set(gpt.updates.values())
    for words in (
        "to the activation '/pos_encoder/Add_output_0'",
        "computes no loss",
        "never updated",
        "'beta1'",
        "classes last",
    ):
        assert any(words in note for note in gpt.notes)


def test_streams_inference_graphs():
    # Torchvision's ResNet-18, less the 4,800 scales that folding BatchNorm takes away.
    assert stream("resnet18").count(stream("resnet18").parameters) == 11_689_512 - 4_800
    assert macs(stream("resnet18")) == 1_814_073_344
    # FSRCNN's 8-bit weights are used once for each pixel, and two of its 12 x 12 x 3 x 3 layers share theirs.
    fsrcnn = stream("fsrcnn")
    assert macs(fsrcnn) == 540 * 960 * (fsrcnn.count(fsrcnn.parameters) + 12 * 12 * 3 * 3)


@pytest.mark.parametrize("name", WITH_CHECKPOINTS)
def test_an_onnx_runtime_folder_is_one_step(name):
    graph, facts = load(name), case(name)
    assert graph.gradients == {parameter: f"{parameter}_grad" for parameter in facts["trainable"]}
    assert graph.count(graph.parameters) == facts["parameter_count"]
    assert graph.inputs[:-1] == tuple(facts["inputs"])
    assert graph.inputs[-1] in ("labels", "target")
    assert graph.loss == graph.outputs[0]
    assert graph.value(graph.learning_rate).item() == pytest.approx(1e-3)
    makers = {output: node for node in graph.nodes for output in node.outputs}
    assert all(name in makers or name in graph.values or name in graph.inputs for name in graph.tensors)
    assert makers[graph.loss].phase is Phase.FORWARD
    golden = np.load(shared(f"corpus/{name}/golden.npz"))
    for parameter in graph.trainable:
        np.testing.assert_array_equal(graph.value(parameter), golden[f"param/{parameter}"])
        assert makers[graph.gradients[parameter]].phase is Phase.BACKWARD
        update = makers[graph.updates[parameter]]
        assert (update.phase, update.op_type in ("AdamWOptimizer", "SGDOptimizerV2")) == (Phase.OPTIMIZER, True)
    assert all(graph.tensors[state].role is graph.tensors[new].role for state, new in graph.updates.items())
    assert not [note for note in graph.notes if "is declared as" in note]


@pytest.mark.parametrize("name", ["cnn", "gpt2_tiny", "bert_tiny", "shape_ops"])
def test_shapes_match_what_onnx_runtime_computed(name):
    graph, computed = load(name), np.load(shared(f"corpus/{name}/intermediates.npz"))
    keys = [key for key in computed if key[2:] in graph.tensors]
    assert len(keys) > len(computed) / 2
    assert {key: graph.tensors[key[2:]].shape for key in keys} == {key: computed[key].shape for key in keys}


@pytest.mark.parametrize("name", WITH_CHECKPOINTS + FORWARD_ONLY)
def test_forward_exports(name):
    graph, facts = load(name if name in FORWARD_ONLY else f"{name}/forward.onnx"), case(name)
    assert graph.count(graph.parameters) == facts["parameter_count"]
    assert (graph.inputs, graph.trainable) == (tuple(facts["inputs"]), ())
    assert set(graph.parameters).isdisjoint(facts.get("float_constants", ()))


@pytest.mark.parametrize("name", FULL_SIZE)
def test_full_size_models_match_pytorchs_counts(name):
    facts = case(name)
    measured = facts["measurements"][0]
    graph = load(name, measured)
    assert graph.count(graph.parameters) == graph.count(graph.trainable) == facts["parameter_count"]
    assert macs(graph) == pytest.approx(measured["flops_forward_backward"] / 2, rel=0.01)
    for path in sorted(shared(f"corpus/{name}").glob("forward*.onnx")):
        assert macs(load(f"{name}/{path.name}", measured)) == pytest.approx(measured["flops_forward"] / 2, rel=0.01)


def test_the_files_of_a_folder_alone():
    alone = pickle.loads(pickle.dumps(load("gpt2_tiny_dynamic/training_model.onnx", {"batch": 2, "seq": 5})))
    assert alone.tensors["labels"].shape == (10,)
    assert set(alone.updates) == {f"{name}_grad.accumulation.buffer" for name in alone.trainable}
    assert set(alone.trainable) <= set(alone.values)
    assert load("mlp_mse_1fc/eval_model.onnx").inputs == ("input", "target")
    with pytest.raises(TilegradError, match="Pass the folder"):
        load("cnn/optimizer_model.onnx")


def test_a_checkpoint_may_be_absent_but_not_another_models(tmp_path):
    for name in ("training_model.onnx", "optimizer_model.onnx"):
        shutil.copyfile(shared(f"corpus/cnn/{name}"), tmp_path / name)
    graph = load_onnx(tmp_path)
    assert (graph.inputs, graph.count(graph.parameters)) == (("input", "labels"), 1045)
    assert graph.tensors["bn1.running_mean"].role is Role.FROZEN
    assert {"bn1.running_mean", "step"} <= set(graph.updates)
    shutil.copyfile(shared("corpus/mlp_mse_1fc/checkpoint"), tmp_path / "checkpoint")
    with pytest.raises(TilegradError, match=r"'fc.weight' is float32\[5, 12\], but float32\[4, 8\] in the checkpoint"):
        load_onnx(tmp_path)


def test_a_damaged_checkpoint_is_read_or_refused(tmp_path):
    original, path = shared("corpus/mlp_mse_1fc/checkpoint").read_bytes(), tmp_path / "checkpoint"
    path.write_bytes(original[: len(original) // 2])
    with pytest.raises(TilegradError, match="truncated"):
        read_checkpoint(path)
    generator, refused = random.Random(0), 0
    for _ in range(300):
        data = bytearray(original)
        data[generator.randrange(len(data))] = generator.randrange(256)
        path.write_bytes(data)
        try:
            assert all(stored.value().shape == stored.shape for stored in read_checkpoint(path).tensors.values())
        except TilegradError:
            refused += 1
    assert 0 < refused < 300


def test_training_resumes_from_a_checkpoint_with_optimizer_state(tmp_path):
    """ONNX Runtime 1.19.2 saved this one after a step of `mlp_mse_1fc`."""
    for name in ("training_model.onnx", "optimizer_model.onnx"):
        shutil.copyfile(shared(f"corpus/mlp_mse_1fc/{name}"), tmp_path / f"run_{name}")
    shutil.copyfile(ROOT / "tests/data/checkpoint_after_one_step", tmp_path / "run_checkpoint")
    graph, gradient = load_onnx(tmp_path), np.load(shared("corpus/mlp_mse_1fc/golden.npz"))["grad/fc.weight"]
    assert graph.value("step").item() == 1
    np.testing.assert_allclose(graph.value("fc.weight.first_moment"), 0.1 * gradient, rtol=1e-4)
    np.testing.assert_allclose(graph.value("fc.weight.second_moment"), 0.001 * gradient**2, rtol=1e-4)
