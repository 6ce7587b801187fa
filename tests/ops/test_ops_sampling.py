"""Tiles and gradients of the sampling, spectral and quantising operators. ONNX's node suite checks their values."""

import numpy as np
import pytest

from operator_checks import check_gradient, check_tiles, lowered, run

CASES = {
    "grid_linear": (lowered("GridSample"), [(2, 2, 4, 5), (2, 3, 3, 2)]),
    "grid_cubic": (lowered("GridSample", mode="cubic", padding_mode="reflection"), [(1, 2, 4, 5), (1, 2, 3, 2)]),
    "affine_grid": (lowered("AffineGrid", ..., [2, 1, 3, 4]), [(2, 2, 3)]),
    "col2im": (lowered("Col2Im", ..., [4, 4], [3, 3], pads=(1, 1, 1, 1), strides=(2, 2)), [(2, 18, 4)]),
    "dft": (lowered("DFT", ..., 7), [(3, 5, 2)]),
    "real_inverse_dft": (lowered("DFT", inverse=1, onesided=1), [(3, 5, 2)]),
    "stft": (lowered("STFT", ..., 3, ...), [(2, 20, 1), (8,)]),
}


@pytest.mark.parametrize("name", CASES)
def test_tiles_and_gradient(name):
    build, shapes = CASES[name]
    arrays = [np.random.default_rng(0).standard_normal(shape) for shape in shapes]
    check_tiles(build, *arrays, rounds=1)
    check_gradient(build, *arrays)


def test_quantisation_tiles():
    x = np.random.default_rng(0).standard_normal((3, 6), np.float32)
    check_tiles(lowered("DynamicQuantizeLinear", outputs=3), x)
    check_tiles(lowered("DequantizeLinear", block_size=3), (40 * x).astype(np.int8), x[:, :2])


def test_float16_softmax_tiles_and_survives_a_long_row():
    check_tiles(lowered("Softmax"), np.random.default_rng(0).standard_normal((3, 9)).astype(np.float16))
    assert (run(lowered("Softmax"), np.zeros(2**17, np.float16))[0] == 2.0**-17).all()
