"""The backend's rounding against NumPy's and ml_dtypes' casts."""

import ml_dtypes
import numpy as np
import onnx.parser
import pytest

import tilegrad as tg
from tilegrad.backend.rounding import held, rounded

HALVES = pytest.mark.parametrize("dtype", [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)], ids=str)


def assert_rounds_as_the_cast(values, dtype):
    with np.errstate(all="ignore"):
        expected = values.astype(dtype).astype(np.float32)
        stored, narrow = held(values, dtype), rounded(values, dtype)
        assert (stored.dtype, narrow.dtype) == (np.float32, dtype)
        for found in (stored, narrow.astype(np.float32)):
            np.testing.assert_array_equal(found, expected, strict=True)
            np.testing.assert_array_equal(np.signbit(found), np.signbit(expected))


def every_value(dtype):
    with np.errstate(all="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(np.float32)


@HALVES
def test_every_half_value_stays(dtype):
    assert_rounds_as_the_cast(every_value(dtype), dtype)


@HALVES
def test_every_midpoint_and_its_neighbours(dtype):
    values = every_value(dtype)[: 1 << 15]
    values = values[np.isfinite(values)].astype(np.float64)
    values = np.append(values, 2 * values[-1] - values[-2])  # the last midpoint is where overflow starts
    middle = ((values[1:] + values[:-1]) / 2).astype(np.float32)
    near = np.concatenate([middle, np.nextafter(middle, np.float32(0)), np.nextafter(middle, np.float32(np.inf))])
    assert_rounds_as_the_cast(np.concatenate([near, -near]), dtype)


@HALVES
def test_random_bits_and_extreme_payloads(dtype):
    bits = np.random.default_rng(0).integers(1 << 32, size=1_000_003, dtype=np.uint32)
    bits[:5] = [0x7FFF_FFFF, 0xFFFF_FFFF, 0x7F80_0001, 0x7F7F_FFFF, 0x8000_0001]
    assert_rounds_as_the_cast(bits.view(np.float32), dtype)


@HALVES
def test_any_layout_and_the_input_is_left_alone(dtype):
    block = np.random.default_rng(0).standard_normal((3, 4, 5), np.float32)
    block.flags.writeable = False
    repeated = np.broadcast_to(block[0, 0], (2, 5))
    for values in (block.transpose(1, 2, 0), block[::-1, :, ::2], block[:0], block[0, 0, 0, ...], repeated):
        assert_rounds_as_the_cast(values, dtype)


def test_float64_is_rounded_once():
    # Through float32 this would first become the tie 1 + 2^-11, and then 1.
    assert held(np.array(1 + 2.0**-11 + 2.0**-40), np.dtype(np.float16)) == 1 + 2.0**-10


def test_run_rounds_after_each_node_and_returns_half_arrays():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        there_and_back (float[3] x, float16[3] y) => (float16[3] z) {
            half = Cast<to = 10>(x)
            total = Add(half, y)
            z = Sub(total, y)
        }""")
    inputs = {"x": np.float32([1, 6e4, 2049]), "y": np.float16([2048, 6e4, -2048])}
    np.testing.assert_array_equal(
        tg.run(tg.load_workload(model), inputs)["z"], np.float16([0, np.inf, 2048]), strict=True
    )
