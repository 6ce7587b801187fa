"""The caps that the tests of limits rely on do bite."""

import sys

import pytest

import tilegrad as tg
from capped import capped


def spin():
    while True:
        pass


def test_a_result_and_a_refusal_come_back():
    assert capped(divmod, 7, 2) == (3, 1)
    with pytest.raises(tg.TilegradError, match="no_such_chip"):
        capped(tg.load_accelerator, "no_such_chip")


def test_a_hang_fails():
    with pytest.raises(pytest.fail.Exception, match="more than 1 s"):
        capped(spin, seconds=1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
def test_a_large_allocation_fails():
    with pytest.raises(pytest.fail.Exception, match="MemoryError"):
        capped(bytearray, 200 << 20, mebibytes=100)
