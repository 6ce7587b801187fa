"""The loss scale's settings, and how it moves from step to step."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from tilegrad.arguments import checked_integer, checked_number
from tilegrad.errors import TilegradError, require_choice
from tilegrad.graph import Graph

_DEFAULT_MINIMUM, _DEFAULT_MAXIMUM = 1.0, 2.0**24
_SMALLEST, _LARGEST = 2.0**-126, 2.0**127


class ScaleLevel(NamedTuple):
    scale: float
    clean_steps: int = 0  # since the last growth or overflow


@dataclass(frozen=True)
class LossScale:
    """The factor on the loss that keeps small half gradients from becoming zero. It moves as PyTorch's GradScaler.

    After an overflow, "skip" drops the step and "retry" repeats its backward pass at lower scales. `minimum` and
    `maximum` default to 1 and 2**24, widened to take in `initial`. With `dynamic=False` the scale stays.

    >>> LossScale(initial=1024, growth_interval=100).growth_factor
    2.0
    """

    initial: float = 65536.0
    _: KW_ONLY
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    on_overflow: str = "skip"
    minimum: float | None = None
    maximum: float | None = None
    dynamic: bool = True

    def __post_init__(self) -> None:
        checked: dict[str, float] = {
            name: _checked_scale(f"LossScale's {name}", getattr(self, name))
            for name in ("initial", "minimum", "maximum")
            if name == "initial" or getattr(self, name) is not None
        }
        for name, limits in (("growth_factor", (1, np.inf)), ("backoff_factor", (0, 1))):
            checked[name] = checked_number(f"LossScale's {name}", getattr(self, name))
            if not limits[0] < _single(checked[name]) < limits[1]:
                wanted = "above 1" if limits[0] else "between 0 and 1"
                raise TilegradError(f"LossScale's {name}={checked[name]:g} is not allowed. Give a number {wanted}.")
        checked["growth_interval"] = checked_integer("LossScale's growth_interval", self.growth_interval, 1)
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        require_choice("LossScale's on_overflow", self.on_overflow, ("skip", "retry"))
        if not isinstance(self.dynamic, bool):
            raise TilegradError(f"LossScale's dynamic={self.dynamic!r} is not allowed. Give True or False.")
        if self.on_overflow == "retry" and not self.dynamic:
            raise TilegradError('on_overflow="retry" lowers the scale, which dynamic=False forbids. Leave one out.')
        lowest, highest = scale_range(self)
        if not lowest <= self.initial <= highest:
            raise TilegradError(
                f"LossScale's initial={self.initial:g} is not between minimum={lowest:g} and maximum={highest:g}. "
                "Change one of them."
            )


def scale_range(policy: LossScale) -> tuple[float, float]:
    return (
        min(_DEFAULT_MINIMUM, policy.initial) if policy.minimum is None else policy.minimum,
        max(_DEFAULT_MAXIMUM, policy.initial) if policy.maximum is None else policy.maximum,
    )


def after_overflow(policy: LossScale, scale: float) -> ScaleLevel:
    return ScaleLevel(max(_single(scale * policy.backoff_factor), scale_range(policy)[0]) if policy.dynamic else scale)


def after_success(policy: LossScale, level: ScaleLevel) -> ScaleLevel:
    if policy.dynamic and level.clean_steps + 1 >= policy.growth_interval:
        return ScaleLevel(_single(min(level.scale * policy.growth_factor, scale_range(policy)[1])))
    return ScaleLevel(level.scale, level.clean_steps + 1)


def policy_for(step: Graph, loss_scale: LossScale | float | str | None) -> LossScale:
    """What a trainer's `loss_scale` argument stands for. No scaling is a static scale of 1."""
    if isinstance(loss_scale, LossScale):
        return loss_scale
    if isinstance(loss_scale, str) and loss_scale == "auto":
        in_float16 = any(step.tensors[name].dtype == np.float16 for name in step.gradients.values())
        return LossScale() if in_float16 or step.precision == "fp16" else LossScale(1, dynamic=False)
    if loss_scale is not None and not isinstance(loss_scale, Real):
        raise TilegradError(f'loss_scale={loss_scale!r} is not allowed. Give tg.LossScale(), a number, None or "auto".')
    return LossScale(1 if loss_scale is None else _checked_scale("loss_scale", loss_scale), dynamic=False)


def _checked_scale(label: str, value: float) -> float:
    scale = checked_number(label, value, positive=True)
    if not _SMALLEST <= scale <= _LARGEST:
        raise TilegradError(f"{label}={scale:g} does not fit float32. Give a number from 2**-126 to 2**127.")
    return _single(scale)


def _single(value: float) -> float:
    """The graph holds the scale in float32, and unscaling must divide by the same number."""
    with np.errstate(over="ignore"):
        return float(np.float32(value))
