"""Sliders that scale an accelerator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import ipywidgets as widgets
import traitlets

from tilegrad.accelerator import Accelerator
from tilegrad.accelerator.scaling import PARTS, Part, improving_factor, present_fields, scaled
from tilegrad.widgets.view import Quiet, button, set_class

_FACTORS = (0.125, 0.25, 0.5, 1, 2, 4, 8)
_STYLE = {"description_width": "114px"}


class HardwareControls(widgets.VBox):  # type: ignore[misc]
    """`value` holds each part to scale with its factor, in turn. A slider reads in the accelerator's own units.

    >>> import tilegrad as tg
    >>> controls = HardwareControls()
    >>> controls.show(tg.load_accelerator("edge_npu"))
    >>> controls.sliders["On-chip memory"].value = 2
    >>> controls.sliders["On-chip memory"].label
    '8 MiB'
    """

    value: Any = traitlets.Any(())

    def __init__(self) -> None:
        self.sliders: dict[str, widgets.SelectionSlider] = {}
        self.reset_button = button("Reset the sliders")
        super().__init__()
        self._figures: dict[str, str | int] = {}  # of each part that the accelerator has, before scaling
        self._quiet = Quiet()
        self.reset_button.on_click(lambda _button: self.reset())
        self.reset_button.disabled = True
        self.observe(lambda change: setattr(self.reset_button, "disabled", not change["new"]), "value")
        self.show(None)

    def show(self, chip: Accelerator | None) -> None:
        """Read in this accelerator's figures. The factors stay."""
        fields = {part.label: present_fields(chip, part) for part in PARTS} if chip else {}
        self._figures = {label: next(iter(values.values())) for label, values in fields.items() if values}
        self._place(self._factors())
        self.value = tuple((part, factor) for part, factor in self.value if part.label in self._figures)

    def reset(self) -> None:
        self._place({})
        self.value = ()

    def improve(self, part: Part) -> None:
        """Scale the accelerator as it now is, just as the advice did."""
        factors = self._factors()
        self._place(factors | {part.label: factors[part.label] * improving_factor(part)})
        self.value = (*self.value, (part, improving_factor(part)))

    def _factors(self) -> dict[str, float]:
        return {label: slider.value for label, slider in self.sliders.items()}

    def _place(self, factors: Mapping[str, float]) -> None:
        old = self.sliders
        self.sliders = {label: self._slider(label, factors.get(label, 1)) for label in self._figures}
        self.children = [*self.sliders.values(), self.reset_button]
        for slider in set(old.values()) - set(self.children):
            slider.close()
        self._mark_changed()

    def _slider(self, label: str, factor: float) -> widgets.SelectionSlider:
        """A slider is replaced when its options change: a browser would answer new options by moving it."""
        options, slider = _options(self._figures[label], factor), self.sliders.get(label)
        if slider is None or slider.options != options:
            slider = widgets.SelectionSlider(description=label, options=options, value=factor, style=_STYLE)
            slider.observe(self._take, "value")
        with self._quiet:
            slider.value = factor
        return slider

    def _take(self, _change: object) -> None:
        if not self._quiet:
            self._mark_changed()
            factors = self._factors()
            self.value = tuple((part, factors[part.label]) for part in PARTS if factors.get(part.label, 1) != 1)

    def _mark_changed(self) -> None:
        for slider in self.sliders.values():
            set_class(slider, "tilegrad-changed", slider.value != 1)


def _options(figure: str | int, factor: float) -> tuple[tuple[str, float], ...]:
    """Where several factors round to one count, the present one is kept, and after it 1."""
    factors = sorted({*_FACTORS, factor}, key=lambda each: (each == factor, each == 1, each))
    by_text = {_brief(scaled(figure, each)): each for each in factors}
    return tuple(sorted(by_text.items(), key=lambda option: option[1]))


def _brief(figure: str | int) -> str:
    number, _, unit = str(figure).partition(" ")
    return f"{float(number):.4g} {unit}" if "." in number else str(figure)
