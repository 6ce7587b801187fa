"""Searches over strategies. Each is judged by its real schedule; counts bound the work, not the clock."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm

from tilegrad.accelerator import Accelerator
from tilegrad.errors import TilegradError
from tilegrad.graph import Graph
from tilegrad.scheduler import Schedule, schedule_tiles
from tilegrad.search.energy import energy_by_component
from tilegrad.tiler import Strategy, tile_graph

OBJECTIVES: dict[str, Callable[[Schedule], tuple[float, ...]]] = {
    "latency": lambda schedule: (schedule.latency_cycles, len(schedule.tasks)),
    "energy": lambda schedule: (_joules(schedule), schedule.latency_cycles),
    "edp": lambda schedule: (_joules(schedule) * schedule.latency_cycles, schedule.latency_cycles),
}
_QUICK_NODES = 400  # the quick search gives up after as many fruitless settings as fit in this
_GOOD_ENOUGH = 1.04  # times the lower bound
_FULL_LINKS = 0.9  # of the step's time
_THOROUGH_TILES = 40_000  # what the thorough search may schedule in all
_FEWEST_TRIALS, _MOST_TRIALS = 4, 64
_SETTINGS: tuple[tuple[str, tuple[object, ...]], ...] = (
    ("compute_weight", (1.0, 0.25, 4.0, 0.05)),
    ("costly_fusion", (False, True)),
    ("band_share", (0, 0.25, 1.0)),
    ("prefetch_share", (0.5, 0.125)),
    ("staging_share", (0.03, 0.33)),
    ("weight_gradients_first", (True, False)),
)


def _joules(schedule: Schedule) -> float:
    return sum(energy_by_component(schedule).values())


def _tuned(strategy: Strategy, **settings: Any) -> Strategy:
    return replace(strategy, tuning=replace(strategy.tuning, **settings))


class Search:
    """`best` is the best schedule so far."""

    def __init__(self, graph: Graph, chip: Accelerator, strategy: Strategy, objective: str) -> None:
        self.graph, self.chip, self.objective = graph, chip, objective
        self._budget_bytes: int | None = None
        self.first = self.best = schedule_tiles(tile_graph(graph, chip, strategy))
        self._score = self._scored(self.best)
        self._tried = [strategy]

    def quick(self) -> None:
        """The step unfused and unstacked, so that neither loses, and in a small step a few other settings."""
        first, tiling = self.first, self.first.tiling
        if tiling.strategy.tuning_is_given:
            return
        if self.objective != "latency":  # traffic costs more energy than idle cores do
            self._try(_tuned(tiling.strategy, compute_weight=0.05))
        if not self._has_fused_large_tensors():
            self._try(replace(tiling.strategy, fusion="off"))
        if self._has_doubtful_stacks():
            self._try(_tuned(tiling.strategy, band_share=0))
        busy_cycles = sum(cost.cycles for task in first.tasks for cost in task.costs)
        most = max(len(core_set.cores) for core_set in tiling.core_sets)
        fewer = [1 << power for power in reversed(range((most - 1).bit_length())) if not tiling.strategy.pins]
        others = [_tuned(tiling.strategy, most_cores=n) for n in fewer if busy_cycles / n < 0.8 * first.latency_cycles]
        if others and others[-1].tuning.most_cores == 1:  # the step takes longer than all its work on one core
            self._try(others.pop())
        others += [_tuned(tiling.strategy, costly_fusion=False), _tuned(tiling.strategy, compute_weight=1.0)]
        failures_left = _QUICK_NODES // max(1, len(tiling.graph.nodes))
        for strategy in others:
            if failures_left and self.best.latency_cycles > _GOOD_ENOUGH * tiling.lower_bound_cycles:
                failures_left -= not self._try(strategy)

    def thorough(self, seed: int, budget_bytes: int | None, progress: bool) -> None:
        """Go on from the quick search, keeping within the budget that it met."""
        self._budget_bytes = budget_bytes
        self._try(replace(self.first.tiling.strategy, fusion="off"))
        trials = min(_MOST_TRIALS, max(_FEWEST_TRIALS, _THOROUGH_TILES // max(1, len(self.first.tasks))))
        neighbours = self._neighbours(random.Random(seed))
        for _ in tqdm(range(trials), desc=f"Searching {self.graph.name}", leave=False, disable=not progress):
            self._try(next(neighbours))

    def _try(self, strategy: Strategy) -> bool:
        """Whether it gives the best schedule so far."""
        if strategy in self._tried:
            return False
        self._tried.append(strategy)
        try:
            schedule = schedule_tiles(tile_graph(self.graph, self.chip, strategy))
        except TilegradError:  # a mapping that the first strategy honoured may not suit other groups
            return False
        if (score := self._scored(schedule)) < self._score:
            self.best, self._score = schedule, score
        return self.best is schedule

    def _scored(self, schedule: Schedule) -> tuple[float, ...]:
        excess = max(0, schedule.peak_bytes - self._budget_bytes) if self._budget_bytes else 0
        return (excess, *OBJECTIVES[self.objective](schedule))

    def _link_cycles(self, offchip_bytes: int) -> float:
        return offchip_bytes / max(core_set.offchip_bytes_per_cycle[-1] for core_set in self.first.tiling.core_sets)

    def _has_doubtful_stacks(self) -> bool:
        """Stacks save traffic, and their small bands idle the cores. They surely pay only where the links are full."""
        tiling = self.first.tiling
        if tiling.strategy.pins or not any(group_step.allocation.repeats for group_step in tiling.group_steps):
            return False
        return self._link_cycles(self.first.offchip_bytes) < _FULL_LINKS * self.first.latency_cycles

    def _has_fused_large_tensors(self) -> bool:
        """Whether fusion keeps more bytes off the links than the step moves, so that undoing it is hopeless."""
        tiling = self.first.tiling
        room = max(core_set.combined_bytes for core_set in tiling.core_sets)
        hidden = (
            tiling.views.tensors[name].size_bytes
            for group in dict.fromkeys(group_step.group for group_step in tiling.group_steps)
            if len({node.source for node in group.nodes}) > 1
            for node in group.nodes
            for name in node.outputs
            if name not in group.writes
        )
        return self._link_cycles(2 * sum(size for size in hidden if size > room / 3)) > self.first.latency_cycles

    def _neighbours(self, rng: random.Random) -> Iterator[Strategy]:
        """Each setting in turn, and between them changes to the groups that take the most time."""
        settings = [(name, values[at]) for at in range(4) for name, values in _SETTINGS if at < len(values)]
        while True:
            for name, value in settings:
                strategy = self.best.tiling.strategy
                fused = replace(strategy, fusion=self.first.tiling.strategy.fusion)
                yield _tuned(fused, **{name: value})
                yield self._changed_group(rng)
            for _ in settings:
                yield self._changed_group(rng)

    def _changed_group(self, rng: random.Random) -> Strategy:
        """Another split for one group, or a cut through it, and the same for the groups that have its shape."""
        strategy, tasks = self.best.tiling.strategy, self.best.tasks
        if not tasks:
            return strategy
        chosen = rng.choices(tasks, [task.end_cycle - task.start_cycle for task in tasks])[0].group
        alike = [group for group in dict.fromkeys(task.group for task in tasks) if group.pattern is chosen.pattern]
        if len(chosen.nodes) > 1 and rng.random() < 0.3:
            at = rng.randrange(1, len(chosen.nodes))
            return replace(strategy, cuts=strategy.cuts | {group.nodes[at].name for group in alike})
        rank = rng.choice([rank for rank in range(5) if rank != strategy.ranks.get(chosen.main.name, 0)])
        return replace(strategy, ranks={**strategy.ranks, **dict.fromkeys((group.main.name for group in alike), rank)})
