"""Sliders that scale an accelerator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import ipywidgets as widgets
import traitlets

from tilegrad.accelerator import Accelerator
from tilegrad.accelerator.edit import accelerator_fields
from tilegrad.accelerator.resize import main_cores

_FACTORS = (0.125, 0.25, 0.5, 1, 2, 4, 8)
_STYLE = {"description_width": "130px"}


class HardwareControls(widgets.HBox):  # type: ignore[misc]
    """`value` holds what to pass to `with_changes`, in turn. Each slider reads in the accelerator's own units.

    >>> import tilegrad as tg
    >>> controls = HardwareControls(tg.load_accelerator("edge_npu"))
    >>> controls.sliders["On-chip memory"].value = 2
    >>> controls.value
    ({'sram.size': '8 MiB'},)
    """

    value: Any = traitlets.Any(())

    def __init__(self, chip: Accelerator | None = None) -> None:
        super().__init__(layout={"flex_flow": "row wrap"})
        self.sliders: dict[str, widgets.SelectionSlider] = {}
        self.show(chip)

    def show(self, chip: Accelerator | None) -> None:
        """Start again from this accelerator as it is."""
        for slider in self.sliders.values():
            slider.close()
        self._groups = _field_groups(chip) if chip else {}
        self.sliders = {label: self._slider(label, group) for label, group in self._groups.items()}
        self.children, self.value = list(self.sliders.values()), ()

    def _slider(self, label: str, group: Mapping[str, str | int]) -> widgets.SelectionSlider:
        first = next(iter(group.values()))
        # Where several factors round to one count, 1 is kept.
        by_text = {str(_scaled(first, factor)): factor for factor in sorted(_FACTORS, key=lambda each: each == 1)}
        options = sorted(by_text.items(), key=lambda option: option[1])
        slider = widgets.SelectionSlider(
            description=label, options=options, value=1, style=_STYLE, layout={"width": "400px"}
        )
        slider.observe(self._take, "value")
        return slider

    def _take(self, _change: object) -> None:
        changes = {
            name: _scaled(value, self.sliders[label].value)
            for label, group in self._groups.items()
            for name, value in group.items()
            if self.sliders[label].value != 1
        }
        # Cores are added last, so that they are copies of the changed ones.
        count = {"cores.count": changes.pop("cores.count")} if "cores.count" in changes else {}
        self.value = tuple(filter(None, (changes, count)))


def _field_groups(chip: Accelerator) -> dict[str, dict[str, str | int]]:
    known, cores = accelerator_fields(chip), main_cores(chip)
    homes = sorted(chip.memories, key=lambda memory: -memory.capacity_bytes)
    links = [each for each in chip.channels if chip.offchip.name not in (*each.senders, *each.receivers)]
    names = {
        "Cores": [f"{core.name}.count" for core in cores] if cores[0].datapath.count > 1 else ["cores.count"],
        "Array": [f"{core.name}.array" for core in cores],
        "Clock": ["clock"],
        "On-chip memory": [f"{memory.name}.size" for memory in homes],
        "On-chip bandwidth": [f"{memory.name}.bandwidth" for memory in homes],
        "Link bandwidth": [f"{channel.name}.bandwidth" for channel in links],
        "Off-chip memory": ["offchip.size"],
        "Off-chip bandwidth": ["offchip.bandwidth"],
    }
    groups = {label: {name: known[name] for name in each if name in known} for label, each in names.items()}
    return {label: group for label, group in groups.items() if group}


def _scaled(value: str | int, factor: float) -> str | int:
    """A count, the sides of an array, or a number and its unit."""
    if isinstance(value, int):
        return max(1, round(value * factor))
    sides = value.split(" x ")
    if all(side.isdecimal() for side in sides):
        return " x ".join(str(_scaled(int(side), factor) if at < 2 else side) for at, side in enumerate(sides))
    number, unit = value.split(" ", 1)
    return f"{float(number) * factor:.10g} {unit}"
