"""ONNX files and ONNX Runtime's training artefacts become graphs. Protobuf goes no further than this package."""

from tilegrad.importers.load import load_onnx
from tilegrad.importers.onnx.dimensions import UnboundDimensionsError
from tilegrad.importers.onnx.export import save_onnx
from tilegrad.importers.onnx.parameters import find_parameters

__all__ = ["UnboundDimensionsError", "find_parameters", "load_onnx", "save_onnx"]
