"""The primitives that run a user's kernel and gradient, and check what those return."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tilegrad.errors import TilegradError
from tilegrad.graph import Array, Attrs, DType, Shape, Tensor, is_float
from tilegrad.ops.core.builder import Builder
from tilegrad.ops.core.lowering import Call
from tilegrad.ops.core.nest import Loop, LoopKind, Nest, at, axis_loops, everything
from tilegrad.ops.core.operands import read
from tilegrad.ops.core.operator import Backward, Family, Gradients, KernelCall, Operator, Signature
from tilegrad.ops.custom.scratch import UserScratch, reserve, term_shapes
from tilegrad.ops.custom.signature import Axes, Indexing, opaque_indexing, signature_indexing, signature_terms

Function: TypeAlias = Callable[..., Any]
_Operand = TypeVar("_Operand")


@dataclass(eq=False)
class UserOperator(Operator):
    name: str
    op_type: str
    function: Function
    derivative: Function | None
    signature: str | None
    shape_rule: Function | None
    reduced: str
    whole: str
    operations: int
    defaults: Attrs
    dtype: DType | None
    family: Family
    extra: UserScratch
    weight_slots: tuple[int, ...] = ()

    def lower(self, call: Call) -> Sequence[Tensor]:
        attrs = {name: attribute_value(name, call.attr(name, default)) for name, default in self.defaults.items()}
        inputs = call.all_inputs()
        workspace = self.workspace(call.builder, attrs, inputs, self.extra.workspace)
        outputs = call.builder.add_many(self.name, *inputs, *workspace, **attrs)
        return outputs[: len(outputs) - len(self.extra.saved)]

    def workspace(self, builder: Builder, attrs: Attrs, inputs: Sequence[Tensor], terms: Sequence[str]) -> list[Tensor]:
        indexing = self.indexing_with(attrs, inputs, terms)
        shapes = [[1 if loop is None else indexing.sizes[loop] for loop in axes] for axes in indexing.inputs]
        return [reserve(builder, tuple(shape), self._result_type(inputs)) for shape in shapes[len(inputs) :]]

    def given(self, operands: Sequence[_Operand]) -> Sequence[_Operand]:
        """A node reads the user's inputs, then its workspace."""
        return operands[: len(operands) - len(self.extra.workspace)]

    def indexing(self, attrs: Attrs, inputs: Sequence[Tensor]) -> Indexing:
        return self.indexing_with(attrs, self.given(inputs), self.extra.workspace)

    def indexing_with(self, attrs: Attrs, inputs: Sequence[Tensor], workspace: Sequence[str]) -> Indexing:
        """The workspace follows the user's inputs, and the saved values follow the outputs."""
        shapes = [tensor.shape for tensor in inputs]
        ruled = self._ruled_shapes(self.shape_rule, shapes, attrs) if self.shape_rule else None
        if ruled and not self.signature:
            return opaque_indexing(shapes, ruled)
        signature = self.signature or ",".join(["..."] * len(inputs)) + "->..."
        plain = signature_indexing(signature, shapes, ruled, self.whole, self.reduced)
        if not (workspace or self.extra.saved):
            return plain
        left, right = signature_terms(signature)
        return signature_indexing(
            f"{','.join([*left, *workspace])}->{','.join([*right, *self.extra.saved])}",
            [*shapes, *term_shapes(left, shapes, workspace)],
            [*plain.output_shapes, *term_shapes(left, shapes, self.extra.saved)],
            self.whole,
            self.reduced,
        )

    def _result_type(self, inputs: Sequence[Tensor]) -> DType:
        dtypes = [tensor.dtype for tensor in inputs]
        return next(filter(is_float, dtypes), dtypes[0]) if self.dtype is None else self.dtype

    def infer(self, attrs: Attrs, inputs: Sequence[Tensor]) -> Sequence[Signature]:
        return [(shape, self._result_type(inputs)) for shape in self.indexing(attrs, inputs).output_shapes]

    def nest(self, attrs: Attrs, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Nest:
        return _nest(self.indexing(attrs, inputs), inputs, outputs, self.operations)

    def kernel(self, tile: KernelCall, *arrays: Array) -> tuple[Array, ...]:
        windows = self.given(_windows(tile, self.indexing(tile.attrs, tile.inputs).inputs, arrays))
        results = self.called("kernel", self.function, windows, tile.attrs)
        results = self.counted(
            "kernel", results, len(tile.outputs), "output and saved value" if self.extra.saved else "output"
        )
        return tuple(self.checked("kernel", y, tile.result_shape(i), windows) for i, y in enumerate(results))

    def gradient(self, back: Backward) -> Gradients | None:
        if self.derivative is None:
            return None
        builder, of = back.builder, tuple(back.attrs.items())
        inputs, shown = self.given(back.inputs), len(back.outputs) - len(self.extra.saved)
        incoming = [back.gradients[i] or builder.full(y.shape, 0, y.dtype) for i, y in enumerate(back.outputs[:shown])]
        found: list[Tensor | None] = [None] * len(back.inputs)
        for slot, tensor in enumerate(inputs):
            if back.needed[slot] and is_float(tensor.dtype):
                workspace = self.workspace(builder, back.attrs, inputs, self.extra.gradient_workspace)
                operands = (*inputs, *incoming, *back.outputs[shown:], *workspace)
                found[slot] = builder.add(f"{self.name}:grad", *operands, slot=(slot, len(inputs)), of=of)
        return found

    def called(self, part: str, function: Function, arguments: Sequence[Any], attrs: Attrs) -> Any:
        try:
            return function(*arguments, **attrs)
        except Exception as error:
            raise TilegradError(
                f"The {part} of {self.op_type} raised {type(error).__name__}: {error}. "
                "Correct it and register the operator again."
            ) from error

    def counted(self, part: str, results: Any, count: int, each: str) -> Sequence[Any]:
        several = results if isinstance(results, tuple | list) else (results,)
        if len(several) != count:
            raise TilegradError(
                f"The {part} of {self.op_type} returned {len(several)} values, not {count}. "
                f"Return one array for each {each}."
            )
        return several

    def checked(self, part: str, result: Any, shape: Shape, windows: Sequence[Array]) -> Array:
        array = np.asarray(result)
        if not (array.dtype.kind in "biu" or is_float(array.dtype)):
            found = "None" if result is None else f"values of type {array.dtype}"
            raise TilegradError(f"The {part} of {self.op_type} returned {found}. Return an array of real numbers.")
        if array.shape != shape:
            raise TilegradError(
                f"The {part} of {self.op_type} returned the shape {list(array.shape)} for inputs of "
                f"{[list(window.shape) for window in windows]}, where {list(shape)} is expected. "
                "Correct it, or register the operator with a signature= or shape= that describes it."
            )
        # The caller may overwrite a result, or an input after its last use.
        return array.copy() if any(np.may_share_memory(array, window) for window in windows) else array

    def _ruled_shapes(self, rule: Function, shapes: Sequence[Shape], attrs: Attrs) -> list[Shape]:
        given = self.called("shape rule", rule, shapes, attrs)
        try:
            several = given if len(given) and isinstance(given[0], tuple | list) else [given]
            ruled = [tuple(map(operator.index, shape)) for shape in several]
        except TypeError:
            ruled = []
        if not ruled or any(size < 0 for shape in ruled for size in shape):
            raise TilegradError(
                f"The shape rule of {self.op_type} returned {given!r}. Return a tuple of sizes, or one for each output."
            )
        return ruled


@dataclass(eq=False)
class UserGradient(Operator):
    """The gradient of one input. It reads the inputs, the outputs' gradients, the saved values and its workspace.
    `slot` holds the input's position and the number of inputs, and `of` the attributes. It sums along each loop that
    the input does not follow."""

    name: str
    forward: UserOperator
    derivative: Function
    family = Family.REDUCTION

    def _indexing(self, attrs: Attrs, inputs: Sequence[Tensor]) -> Indexing:
        slot, count = attrs["slot"]
        ahead = self.forward.indexing_with(dict(attrs["of"]), inputs[:count], self.forward.extra.gradient_workspace)
        return replace(
            ahead, inputs=ahead.inputs[:count] + ahead.outputs + ahead.inputs[count:], outputs=(ahead.inputs[slot],)
        )

    def infer(self, attrs: Attrs, inputs: Sequence[Tensor]) -> Sequence[Signature]:
        primal = inputs[attrs["slot"][0]]
        return [(primal.shape, primal.dtype)]

    def nest(self, attrs: Attrs, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Nest:
        return _nest(self._indexing(attrs, inputs), inputs, outputs, self.forward.operations)

    def kernel(self, tile: KernelCall, *arrays: Array) -> Array:
        (slot, count), forward, shape = tile.attrs["slot"], self.forward, tile.result_shape()
        windows = _windows(tile, self._indexing(tile.attrs, tile.inputs).inputs, arrays)
        end = len(windows) - len(forward.extra.gradient_workspace)
        first_saved = end - len(forward.extra.saved)
        inputs, incoming = windows[:count], windows[count:first_saved]
        arguments = [tuple(incoming) if incoming[1:] else incoming[0], *inputs, *windows[first_saved:end]]
        results = forward.called("gradient", self.derivative, arguments, dict(tile.attrs["of"]))
        result = forward.counted("gradient", results, count, "input")[slot]
        if result is None and count > 1:
            return np.zeros(shape, inputs[slot].dtype)
        if not (forward.signature or forward.shape_rule) and np.shape(result) == incoming[0].shape != shape:
            padded = (1,) * (incoming[0].ndim - len(shape)) + shape
            result = np.sum(result, tuple(axis for axis, size in enumerate(padded) if size == 1)).reshape(shape)
        return forward.checked("gradient", result, shape, windows)


def _nest(indexing: Indexing, inputs: Sequence[Tensor], outputs: Sequence[Tensor], operations: int) -> Nest:
    loops = list(axis_loops(indexing.sizes, unsplittable=sorted(indexing.unsplittable)))
    for position, loop in enumerate(loops):
        if position not in indexing.outputs[0]:
            kind = LoopKind.WHOLE if position in indexing.unsplittable else LoopKind.REDUCTION
            loops[position] = Loop(loop.size, kind, "C")
    maps = [
        tuple(everything(size) if loop is None else at(loop) for loop, size in zip(axes, tensor.shape, strict=True))
        for axes, tensor in zip(indexing.inputs + indexing.outputs, (*inputs, *outputs), strict=True)
    ]
    return Nest(tuple(loops), tuple(maps[: len(inputs)]), tuple(maps[len(inputs) :]), operations)


def _windows(tile: KernelCall, operands: Sequence[Axes], arrays: Sequence[Array]) -> list[Array]:
    """Exactly the tile's part of each input, which the user's function cannot write to."""
    windows = []
    for slot, (axes, tensor) in enumerate(zip(operands, tile.inputs, strict=True)):
        spans = [range(size) if loop is None else tile.box[loop] for loop, size in zip(axes, tensor.shape, strict=True)]
        window = np.asarray(read(tile, slot, arrays[slot], spans)).view()
        window.flags.writeable = False
        windows.append(window)
    return windows


def attribute_value(name: str, value: Any) -> Any:
    """In a form that hashes and goes into JSON."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, tuple | list):
        return tuple(attribute_value(name, item) for item in value)
    if value is None or isinstance(value, int | float | str):
        return value
    raise TilegradError(
        f"The attribute '{name}' is a {type(value).__name__}. Give a number, a string or a list of them."
    )
