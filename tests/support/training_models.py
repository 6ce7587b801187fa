"""Small seeded models and batches for the tests of training."""

import numpy as np

from tilegrad.graph import Role, Tensor, is_float
from tilegrad.ops import Builder
from tilegrad.ops.products.matmul import matmul


def model(build, shape, weights, dtype=np.float64, data="x"):
    """The graph of `build(builder, x, *weights)`. `weights` maps names to shapes."""
    builder, rng = Builder(), np.random.default_rng(0)
    tensors = [builder.declare(data, shape, dtype, Role.INPUT)]
    for name, size in weights.items():
        tensors.append(builder.declare(name, size, dtype, Role.PARAMETER, rng.normal(0, 0.5, size).astype(dtype)))
    builder.begin("body", "Body")
    results = build(builder, *tensors)
    outputs = tuple(tensor.name for tensor in ([results] if isinstance(results, Tensor) else results))
    return builder.finish(name="small", inputs=(data,), outputs=outputs, parameters=tuple(weights))


def two_layers(dtype=np.float64, batch=5):
    def build(builder, x, first, second):
        builder.begin("fc1", "MatMul")
        hidden = builder.add("tanh", matmul(builder, x, first))
        builder.begin("fc2", "MatMul")
        return matmul(builder, hidden, second)

    return model(build, (batch, 3), {"fc1.weight": (3, 6), "fc2.weight": (6, 4)}, dtype)


def batch_for(graph, seed=1):
    rng, tensors = np.random.default_rng(seed), [graph.tensors[name] for name in graph.inputs]
    return {
        t.name: (rng.standard_normal(t.shape) if is_float(t.dtype) else rng.integers(0, 2, t.shape)).astype(t.dtype)
        for t in tensors
    }


def mlp_recipe(batch=4, width=8, layers=1, **more):
    """8 features, `layers` hidden layers and 2 classes."""
    config = {"features": 8, "hidden": [width] * layers, "classes": 2}
    return {"model": "mlp", "config": config, "dims": {"batch": batch}, **more}


def gpt2_recipe(batch=2, seq=4, **sizes):
    config = {"layers": 1, "hidden": 8, "heads": 2, "ffn": 12, "vocab": 11, "positions": seq, "dropout": 0} | sizes
    return {"model": "gpt2", "config": config, "dims": {"batch": batch, "seq": seq}}
