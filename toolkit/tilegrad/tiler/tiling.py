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
from tilegrad.tiler.fusion import Fuser
from tilegrad.tiler.layout import Layout
from tilegrad.tiler.order import issue_order
from tilegrad.tiler.pins import Pins, Strategy
from tilegrad.tiler.pools import Pool
from tilegrad.tiler.records import Tiling, Wave
from tilegrad.tiler.stacks import Stacker
from tilegrad.tiler.updates import with_safe_updates


def tile_graph(graph: Graph, accelerator: Accelerator, strategy: Strategy) -> Tiling:
    if graph.static_inputs:
        raise TilegradError(
            f"The shapes in {graph.name} depend on the values of the inputs {listing(graph.static_inputs)}, so it can "
            "be run but not costed. Export it with those inputs as constants."
        )
    graph = with_safe_updates(graph)
    layout = Layout(graph)
    tuning, pins = strategy.tuning, Pins(strategy, graph, accelerator)
    order = issue_order(graph, layout, strategy.early_updates, tuning.weight_gradients_first)
    compute = compute_bound_cycles(order, layout, accelerator)
    traffic = traffic_bound_cycles(*compulsory_bytes(graph, order, layout), accelerator)
    # Where off-chip traffic bounds the step, most compute time hides behind it. Few values keep the caches warm.
    weight = tuning.compute_weight or next(
        (each for each in (1.0, 0.5, 0.25) if compute > traffic * each**2 / 2), 0.125
    )
    fuser = Fuser(graph, layout, order, accelerator, pins, weight)
    allocator, stacker = Allocator(accelerator, fuser), Stacker(fuser)
    groups = fuser.groups()
    allocator.require_few_pinned_tiles(groups)
    for stack in stacker.stacks(groups):
        stop_if_cancelled()
        allocator.add_stack(stack, stacker)
    pins.check_all_honoured()
    waves = tuple(allocator.cutter.waves)
    notes = (*pins.notes, *_notes(waves, fuser.pools, accelerator))
    return Tiling(graph, accelerator, strategy, layout, fuser.pools, waves, weight, int(max(compute, traffic)), notes)


def _notes(waves: tuple[Wave, ...], pools: tuple[Pool, ...], accelerator: Accelerator) -> tuple[str, ...]:
    """Each pool is named by its first core. A pin may also name a core that `most_cores` left out of the pools."""
    first = {core: pool.cores[0] for pool in pools for core in pool.cores}
    used = dict.fromkeys(
        (first.get(wave.tiles[0].core, wave.tiles[0].core), member.family, member.data_type)
        for wave in waves
        for member in wave.group.pattern.members
    )
    notes = []
    for number, family, data_type in used:
        core = accelerator.cores[number]
        if family not in core.families:
            notes.append(f"No core of {accelerator.name} declares {family} work, so its vector cores take it.")
        if family is Family.PRODUCT:
            notes += [f"{core.name}: {note}" for note in cost_notes(core.datapath, data_type)]
            declared = core.datapath.operand_precision
            if declared and operand_bits(declared) < operand_bits(data_type):
                notes.append(
                    f"{core.name} declares {declared} operands; its {data_type} MACs are costed at one a cycle."
                )
    return tuple(dict.fromkeys(notes))
