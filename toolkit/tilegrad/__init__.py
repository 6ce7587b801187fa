"""What a training step costs on an accelerator, and whether it still computes the right numbers."""

import lazy_loader

# The names in __init__.pyi load on first use, so that `tilegrad --help` waits for neither onnx nor pandas.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name == "__version__":
        from importlib.metadata import version

        return version("tilegrad")
    return _load(name)
