"""From a graph to tasks: order, fuse, allocate."""

from __future__ import annotations

from tilegrad.accelerator.records import Accelerator
from tilegrad.cancelling import stop_if_cancelled
from tilegrad.cost import cost_notes, operand_bits
from tilegrad.errors import TilegradError, listing
from tilegrad.graph import Graph
from tilegrad.ops import Family
from tilegrad.tiler.allocation import Allocator
from tilegrad.tiler.bounds import compulsory_bytes, compute_bound_cycles, traffic_bound_cycles
from tilegrad.tiler.core_sets import CoreSet
from tilegrad.tiler.fusion import Fuser
from tilegrad.tiler.order import issue_order
from tilegrad.tiler.pins import Pins, Strategy
from tilegrad.tiler.records import GroupStep, Tiling
from tilegrad.tiler.stacks import Stacker
from tilegrad.tiler.updates import with_safe_updates
from tilegrad.tiler.views import Views


def tile_graph(graph: Graph, accelerator: Accelerator, strategy: Strategy) -> Tiling:
    if graph.static_inputs:
        raise TilegradError(
            f"The shapes in {graph.name} depend on the values of the inputs {listing(graph.static_inputs)}, so it can "
            "be run but not costed. Export it with those inputs as constants."
        )
    graph = with_safe_updates(graph)
    views = Views(graph)
    tuning, pins = strategy.tuning, Pins(strategy, graph, accelerator)
    order = issue_order(graph, views, strategy.early_updates, tuning.weight_gradients_first)
    compute = compute_bound_cycles(order, views, accelerator)
    traffic = traffic_bound_cycles(*compulsory_bytes(graph, order, views), accelerator)
    # Where off-chip traffic bounds the step, most compute time hides behind it. Few values keep the caches warm.
    weight = tuning.compute_weight or next(
        (each for each in (1.0, 0.5, 0.25) if compute > traffic * each**2 / 2), 0.125
    )
    fuser = Fuser(graph, views, order, accelerator, pins, weight)
    allocator, stacker = Allocator(accelerator, fuser), Stacker(fuser)
    groups = fuser.groups()
    allocator.require_few_pinned_tiles(groups)
    for stack in stacker.stacks(groups):
        stop_if_cancelled()
        allocator.add_stack(stack, stacker)
    pins.check_all_honoured()
    group_steps = tuple(allocator.cutter.group_steps)
    notes = (*pins.notes, *_notes(group_steps, fuser.core_sets, accelerator))
    return Tiling(
        graph, accelerator, strategy, views, fuser.core_sets, group_steps, weight, int(max(compute, traffic)), notes
    )


def _notes(
    group_steps: tuple[GroupStep, ...], core_sets: tuple[CoreSet, ...], accelerator: Accelerator
) -> tuple[str, ...]:
    """Each core set is named by its first core. A pin may also name a core that `most_cores` left out."""
    first = {core: core_set.cores[0] for core_set in core_sets for core in core_set.cores}
    used = dict.fromkeys(
        (first.get(group_step.tiles[0].core, group_step.tiles[0].core), member.family, member.data_type)
        for group_step in group_steps
        for member in group_step.group.pattern.members
    )
    notes = []
    for number, family, data_type in used:
        core = accelerator.cores[number]
        if all(family not in each.families for each in accelerator.cores):
            notes.append(f"No core of {accelerator.name} declares {family} work, so its vector cores take it.")
        if family is Family.PRODUCT:
            notes += [f"{core.name}: {note}" for note in cost_notes(core.datapath, data_type)]
            declared = core.datapath.operand_precision
            if declared and operand_bits(declared) < operand_bits(data_type):
                notes.append(
                    f"{core.name} declares {declared} operands; its {data_type} MACs are costed at one a cycle."
                )
    return tuple(dict.fromkeys(notes))
