"""The view primitives. Their kernels only move elements, so they work on addresses as well as on values."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tilegrad.errors import TilegradError
from tilegrad.graph import Array, Attrs, Tensor
from tilegrad.ops.core.map_reduce import broadcast_shape
from tilegrad.ops.core.operator import Backward, Gradients, KernelCall, Signature, ViewOperator, primitive
from tilegrad.ops.core.regions import Region, indices, shifted, span_intersection, span_of, volume
from tilegrad.ops.core.reshaping import reshaped_regions, segments

Sources = list[tuple[int, Region]]


@primitive
class Reshape(ViewOperator):
    """The same elements in row-major order under `shape`. With an unchanged shape it is the identity."""

    name = "reshape"

    def infer(self, attrs: Attrs, inputs: Sequence[Tensor]) -> Sequence[Signature]:
        shape, source = attrs["shape"], inputs[0]
        if math.prod(shape) != source.size or min(shape, default=0) < 0:
            raise TilegradError(f"{list(source.shape)} ({source.size:,} elements) cannot become {list(shape)}.")
        return [(shape, source.dtype)]

    def sources(self, attrs: Attrs, inputs: Sequence[Tensor], output: Tensor, region: Region) -> Sources:
        return [(0, part) for part in reshaped_regions(inputs[0].shape, output.shape, region)]

    def matching_axes(self, attrs: Attrs, source: Tensor, output: Tensor) -> dict[int, int] | None:
        if not source.size:
            return None
        return {new[0]: old[0] for old, new in segments(source.shape, output.shape) if old and new}

    def kernel(self, tile: KernelCall, *arrays: Array) -> Array:
        return arrays[0].reshape(tile.attrs["shape"])

    def gradient(self, back: Backward) -> Gradients:
        return [back.builder.reshape(back.gradient, back.inputs[0].shape)]


@primitive
class Transpose(ViewOperator):
    """Output axis `i` is source axis `order[i]`."""

    name = "transpose"

    def infer(self, attrs: Attrs, inputs: Sequence[Tensor]) -> Sequence[Signature]:
        order, source = attrs["order"], inputs[0]
        if sorted(order) != list(range(source.rank)):
            raise TilegradError(f"{list(order)} is not an order of the {source.rank} axes of {list(source.shape)}.")
        return [(tuple(source.shape[axis] for axis in order), source.dtype)]

    def sources(self, attrs: Attrs, inputs: Sequence[Tensor], output: Tensor, region: Region) -> Sources:
        return [(0, tuple(region[attrs["order"].index(axis)] for axis in range(output.rank)))]

    def matching_axes(self, attrs: Attrs, source: Tensor, output: Tensor) -> dict[int, int] | None:
        return dict(enumerate(attrs["order"]))

    def kernel(self, tile: KernelCall, *arrays: Array) -> Array:
        return arrays[0].transpose(tile.attrs["order"])

    def gradient(self, back: Backward) -> Gradients:
        order = back.attrs["order"]
        return [back.builder.transpose(back.gradient, [order.index(axis) for axis in range(len(order))])]


@primitive
class Expand(ViewOperator):
    """A broadcast to `shape`."""

    name = "expand"

    def infer(self, attrs: Attrs, inputs: Sequence[Tensor]) -> Sequence[Signature]:
        if min(attrs["shape"], default=0) < 0 or broadcast_shape(inputs[0].shape, attrs["shape"]) != attrs["shape"]:
            raise TilegradError(f"{list(inputs[0].shape)} does not broadcast to {list(attrs['shape'])}.")
        return [(attrs["shape"], inputs[0].dtype)]

    def sources(self, attrs: Attrs, inputs: Sequence[Tensor], output: Tensor, region: Region) -> Sources:
        spans = zip(inputs[0].shape, region[output.rank - inputs[0].rank :], strict=True)
        return [(0, tuple(range(1) if size == 1 else span for size, span in spans))]

    def kernel(self, tile: KernelCall, *arrays: Array) -> Array:
        return np.broadcast_to(arrays[0], tile.attrs["shape"])

    def gradient(self, back: Backward) -> Gradients:
        return [back.builder.unbroadcast(back.gradient, back.inputs[0].shape)]


def _slices(starts: Sequence[int], steps: Sequence[int], counts: Sequence[int]) -> tuple[slice, ...]:
    return tuple(
        slice(start, start + count * step if start + count * step >= 0 else None, step) if count else slice(0)
        for start, step, count in zip(starts, steps, counts, strict=True)
    )


@primitive
class Slice(ViewOperator):
    """Along each axis, `shape[i]` elements from `starts[i]`, `steps[i]` apart. A step may be negative."""

    name = "slice"

    def infer(self, attrs: Attrs, inputs: Sequence[Tensor]) -> Sequence[Signature]:
        for start, step, count, size in zip(
            *(attrs[k] for k in ("starts", "steps", "shape")), inputs[0].shape, strict=True
        ):
            if count < 0 or (count and not (0 <= start < size and 0 <= start + (count - 1) * step < size)):
                raise TilegradError(f"{count} elements from {start} in steps of {step} leave an axis of {size}.")
        return [(attrs["shape"], inputs[0].dtype)]

    def sources(self, attrs: Attrs, inputs: Sequence[Tensor], output: Tensor, region: Region) -> Sources:
        return [(0, tuple(map(shifted, region, attrs["steps"], attrs["starts"])))]

    def kernel(self, tile: KernelCall, *arrays: Array) -> Array:
        return arrays[0][_slices(tile.attrs["starts"], tile.attrs["steps"], tile.attrs["shape"])]

    def gradient(self, back: Backward) -> Gradients:
        zero = back.builder.constant(0, back.gradient.dtype)
        return [back.builder.add("embed", back.gradient, zero, **{**back.attrs, "shape": back.inputs[0].shape})]


@primitive
class Embed(ViewOperator):
    """The opposite of a slice, and so also a constant pad: the first input at `starts`, `steps` apart, in a tensor
    of `shape` that otherwise shows the second input, a scalar."""

    name = "embed"

    def infer(self, attrs: Attrs, inputs: Sequence[Tensor]) -> Sequence[Signature]:
        return [(attrs["shape"], inputs[0].dtype)]

    def sources(self, attrs: Attrs, inputs: Sequence[Tensor], output: Tensor, region: Region) -> Sources:
        inner = []
        for span, start, step, size in zip(region, attrs["starts"], attrs["steps"], inputs[0].shape, strict=True):
            placed = span_intersection(span, shifted(range(size), step, start))
            inner.append(
                shifted(placed, 1, -start) if step == 1 else span_of(np.sort((indices(placed) - start) // step))
            )
        shown = volume(tuple(inner))
        found: Sources = [(0, tuple(inner))] if shown else []
        return [*found, (1, ())] if shown < volume(region) else found

    def kernel(self, tile: KernelCall, *arrays: Array) -> Array:
        result = np.full(tile.attrs["shape"], arrays[1], arrays[0].dtype)
        result[_slices(tile.attrs["starts"], tile.attrs["steps"], arrays[0].shape)] = arrays[0]
        return result

    def gradient(self, back: Backward) -> Gradients:
        builder = back.builder
        inner = builder.add("slice", back.gradient, **{**back.attrs, "shape": back.inputs[0].shape})
        if not back.needed[1]:
            return [inner, None]
        return [inner, builder.add("sub", builder.unbroadcast(back.gradient, ()), builder.unbroadcast(inner, ()))]


@primitive
class Concat(ViewOperator):
    """The inputs side by side along `axis`."""

    name = "concat"

    def infer(self, attrs: Attrs, inputs: Sequence[Tensor]) -> Sequence[Signature]:
        axis, first = attrs["axis"], inputs[0]
        if len({(t.rank, t.shape[:axis], t.shape[axis + 1 :], t.dtype) for t in inputs}) > 1:
            shapes = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in inputs)
            raise TilegradError(f"{shapes} differ in more than axis {axis}, so they cannot be joined.")
        return [((*first.shape[:axis], sum(t.shape[axis] for t in inputs), *first.shape[axis + 1 :]), first.dtype)]

    def sources(self, attrs: Attrs, inputs: Sequence[Tensor], output: Tensor, region: Region) -> Sources:
        axis, start, found = attrs["axis"], 0, []
        for position, tensor in enumerate(inputs):
            span = span_intersection(region[axis], range(start, start + tensor.shape[axis]))
            if len(span):
                found.append((position, (*region[:axis], shifted(span, 1, -start), *region[axis + 1 :])))
            start += tensor.shape[axis]
        return found

    def kernel(self, tile: KernelCall, *arrays: Array) -> Array:
        return np.concatenate(arrays, tile.attrs["axis"])

    def gradient(self, back: Backward) -> Gradients:
        axis, rank, start, parts = back.attrs["axis"], back.gradient.rank, 0, []
        for tensor in back.inputs:
            starts = tuple(start if other == axis else 0 for other in range(rank))
            parts.append(back.builder.add("slice", back.gradient, starts=starts, steps=(1,) * rank, shape=tensor.shape))
            start += tensor.shape[axis]
        return parts


@primitive
class Take(ViewOperator):
    """A gather along `axis` with constant, non-negative `indices`: a flat tuple that has the shape `index_shape`."""

    name = "take"
    weight_slots = (0,)

    def infer(self, attrs: Attrs, inputs: Sequence[Tensor]) -> Sequence[Signature]:
        axis, shape = attrs["axis"], inputs[0].shape
        if attrs["indices"] and not 0 <= min(attrs["indices"]) <= max(attrs["indices"]) < shape[axis]:
            low, high = min(attrs["indices"]), max(attrs["indices"])
            raise TilegradError(f"indices from {low} to {high} leave axis {axis} of {list(shape)}.")
        return [((*shape[:axis], *attrs["index_shape"], *shape[axis + 1 :]), inputs[0].dtype)]

    def sources(self, attrs: Attrs, inputs: Sequence[Tensor], output: Tensor, region: Region) -> Sources:
        axis, after = attrs["axis"], attrs["axis"] + len(attrs["index_shape"])
        places = np.zeros(1, np.int64)  # in the flat table, of which a tile needs only its own part
        for size, span in zip(attrs["index_shape"], region[axis:after], strict=True):
            places = np.add.outer(places * size, indices(span)).reshape(-1)
        taken = np.fromiter(map(attrs["indices"].__getitem__, places.tolist()), np.int64, places.size)
        return [(0, (*region[:axis], span_of(np.unique(taken)), *region[after:]))]

    def kernel(self, tile: KernelCall, *arrays: Array) -> Array:
        return np.take(arrays[0], self._table(tile.attrs), tile.attrs["axis"])

    def gradient(self, back: Backward) -> Gradients:
        axis, table = back.attrs["axis"], back.builder.constant(self._table(back.attrs))
        return [back.builder.add("scatter_add", back.gradient, table, axis=axis, size=back.inputs[0].shape[axis])]

    @staticmethod
    def _table(attrs: Attrs) -> Array:
        return np.array(attrs["indices"], np.int64).reshape(attrs["index_shape"])
