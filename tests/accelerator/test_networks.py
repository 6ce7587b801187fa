"""Networks in one line, and changing the number of cores. Expected values follow from each topology's formula."""

import itertools
import random
from dataclasses import replace

import networkx as nx
import pytest

import tilegrad as tg
from tilegrad import TilegradError, load_accelerator, save_accelerator, with_changes
from tilegrad.accelerator import Topology
from tilegrad.plots.topology import topology_plot

CORES = """\
offchip: {size: 1 GiB, bandwidth: 120 B/cycle, energy: 20 pJ/B}
cores:
  pe:
    copies: %d
    array: {size: 8 x 8, energy: 1 pJ}
    vector: {lanes: 8, energy: 1 pJ}
    memories:
      sram: {size: 1 MiB, bandwidth: 256 B/cycle, energy: 2 pJ/B}
"""
KINDS = ["ring", "mesh", "torus", "bus", "crossbar", "mesh, offchip: corners", "torus, offchip: edges"]
KINDS += ["ring, offchip: all", "crossbar, offchip: first"]


@pytest.fixture
def load(tmp_path):
    def from_text(count, wiring):
        (tmp_path / "chip.yaml").write_text(CORES % count + wiring)
        return load_accelerator(tmp_path / "chip.yaml")

    return from_text


def network(topology):
    return f"network: {{topology: {topology}, bandwidth: 32 B/cycle, energy: 1 pJ/B}}\n"


def by_hand(pairs, offchip=(0,)):
    ends = [f"pe{first}, pe{second}" for first, second in pairs] + [f"pe{core}, offchip" for core in offchip]
    return "links:\n" + "".join(f"- {{between: [{each}], bandwidth: 32 B/cycle, energy: 1 pJ/B}}\n" for each in ends)


def grid(rows, columns):
    return list(nx.convert_node_labels_to_integers(nx.grid_2d_graph(rows, columns), ordering="sorted").edges)


def wiring(chip):
    """The links between cores, as a graph."""
    ends = (channel.name.split("->") for channel in chip.channels)
    return nx.Graph(pair for pair in ends if len(pair) == 2 and "offchip" not in pair)


def loads(chip):
    return {each.receivers[0]: each.bytes_per_cycle for each in chip.channels if each.senders == ("offchip",)}


def names(route):
    return [channel.name for channel in route]


@pytest.mark.parametrize(
    ("topology", "count", "expected"),
    [
        ("ring", 2, nx.path_graph(2)),
        ("ring", 7, nx.cycle_graph(7)),
        ("mesh", 12, nx.grid_2d_graph(3, 4)),
        ("mesh, shape: 2 x 6", 12, nx.grid_2d_graph(2, 6)),
        ("torus", 8, nx.grid_2d_graph(2, 4, periodic=True)),
        ("torus", 12, nx.grid_2d_graph(3, 4, periodic=True)),
        ("crossbar", 5, nx.star_graph(5)),
    ],
)
def test_a_line_gives_the_links_of_its_topology(load, topology, count, expected):
    chip = load(count, network(topology))
    assert nx.is_isomorphic(wiring(chip), expected)
    assert not any("#" in channel.name for channel in chip.channels)


def test_a_bus_is_one_channel_unless_offchip_memory_has_its_own(load):
    assert [(len(bus.senders), bus.bytes_per_cycle) for bus in load(3, network("bus")).channels] == [(4, 32)]
    apart = load(3, network("bus, offchip_bandwidth: 8 B/cycle"))
    assert [(len(bus.senders), bus.bytes_per_cycle) for bus in apart.channels] == [(3, 32), (4, 8)]


def test_a_crossbar_holds_a_port_at_each_end_and_costs_its_energy_once(load):
    topology = Topology(load(4, network("crossbar")))
    (route,) = topology.routes("pe0.sram", "pe3.sram")
    assert names(route) == ["pe0->crossbar", "crossbar->pe3"]
    assert sum(channel.j_per_byte for channel in route) * 1e12 == pytest.approx(1)
    assert names(topology.routes("offchip", "pe1.sram")[0]) == ["offchip->crossbar", "crossbar->pe1"]


def test_a_crossbar_is_drawn_as_a_rail(load):
    figure = topology_plot(load(4, network("crossbar")))
    assert "crossbar: 32 GB/s a port" in [trace.name for trace in figure.data]


@pytest.mark.parametrize(
    ("place", "cores"), [("first", [0]), ("corners", [0, 3, 8, 11]), ("edges", [0, 3, 4, 7, 8, 11]), ("all", range(12))]
)
def test_offchip_links_share_the_bandwidth(load, place, cores):
    assert loads(load(12, network(f"mesh, offchip: {place}"))) == {f"pe{n}.sram": 120 / len(cores) for n in cores}


@pytest.mark.parametrize("topology", KINDS)
def test_a_new_count_equals_an_edited_file_and_can_be_saved(load, tmp_path, topology):
    chip = load(4, network(topology))
    for count in (9, 1, 2, 12, 7):  # each from the last, so that one core must remember its network
        chip = with_changes(chip, {"cores.count": count})
        assert chip == load(count, network(topology))
        saved = load_accelerator(save_accelerator(chip, tmp_path / "saved.yaml"))
        assert names(saved.channels) == names(chip.channels)
        assert names(with_changes(saved, {"cores.count": 6}).channels) == names(load(6, network(topology)).channels)


@pytest.mark.parametrize("topology", KINDS)
def test_a_step_runs_on_every_topology(load, topology):
    result = tg.analyze("mlp", load(6, network(topology)))
    assert tg.audit(result) == []
    assert result.tasks.core.nunique() > 1


def test_eight_cores_of_systolic_quad_are_one_ring():
    chip = with_changes("systolic_quad", {"cores.count": 8})
    assert nx.is_isomorphic(wiring(chip), nx.cycle_graph(8))
    assert [(len(bus.senders), bus.bytes_per_cycle) for bus in chip.channels if bus.name == "bus0"] == [(9, 200)]
    assert chip.notes == ()


def test_changed_rates_survive_a_new_count(load):
    changes = {"pe*->pe*.bandwidth": "64 B/cycle", "offchip.bandwidth": "240 B/cycle"}
    chip = with_changes(with_changes(load(4, network("mesh, offchip: corners")), changes), {"cores.count": 3})
    assert loads(chip) == {"pe0.sram": 120, "pe2.sram": 120}
    assert {each.bytes_per_cycle for each in chip.channels if "offchip" not in each.name} == {64}
    uneven = with_changes(with_changes(chip, {"pe0->pe1.bandwidth": "8 B/cycle"}), {"cores.count": 4})
    assert {each.bytes_per_cycle for each in uneven.channels if "offchip" not in each.name} == {8}
    assert "as slow as the slowest" in uneven.notes[-1]


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [0, 2, 4, 1, 3]])
@pytest.mark.parametrize("count", [3, 8])
def test_a_ring_wired_by_hand_stays_one_ring(load, order, count):
    chip = with_changes(load(len(order), by_hand(itertools.pairwise([*order, 0]))), {"cores.count": count})
    assert nx.is_isomorphic(wiring(chip), nx.cycle_graph(count))
    assert loads(chip) == {"pe0.sram": 32}
    assert "form a ring" in chip.notes[-1]


@pytest.mark.parametrize(("rows", "columns"), [(2, 4), (4, 8)])
def test_a_mesh_wired_by_hand_keeps_its_offchip_bandwidth(load, tmp_path, rows, columns):
    count = rows * columns
    chip = with_changes(load(16, by_hand(grid(4, 4), (0, 3, 12, 15))), {"cores.count": count})
    assert nx.is_isomorphic(wiring(chip), nx.grid_2d_graph(rows, columns))
    assert loads(chip) == {f"pe{core}.sram": 32 for core in (0, columns - 1, count - columns, count - 1)}
    assert load_accelerator(save_accelerator(chip, tmp_path / "saved.yaml")).channels == chip.channels


def test_other_wiring_says_that_it_is_not_rebuilt(load):
    tree = load(4, by_hand([(0, 1), (0, 2), (2, 3)], (0, 3)))
    assert "The wiring is not rebuilt for 8 cores" in with_changes(tree, {"cores.count": 8}).notes[-1]
    assert "The off-chip links offchip->pe3 are lost" in with_changes(tree, {"cores.count": 3}).notes[-2]


def test_a_further_link_is_kept_beside_the_network(load):
    chip = with_changes(load(4, network("ring") + by_hand([(0, 2)])), {"cores.count": 3})
    assert {"pe0->pe2", "pe0->pe2#2"} <= set(names(chip.channels))
    assert "not rebuilt" in chip.notes[-1]


@pytest.mark.parametrize(
    ("topology", "message"),
    [
        ("mash", "network.topology: .*Did you mean 'mesh'"),
        ("mesh, shape: 3 x 3", "network.shape: give rows and columns for 6 cores, such as 2 x 3"),
        ("ring, shape: 2 x 3", "network.shape: a ring has no shape"),
        ("ring, offchip: corners", "network.offchip: 'corners' does not suit a ring. Use one of bus, first, all"),
        ("ring, between: [pe, offchip]", "network.between: a network joins cores only"),
        ("ring, between: pf", "network.between: 'pf' is no core"),
        ("ring, offchip: none, offchip_bandwidth: 1 GB/s", "network.offchip_bandwidth: .*Say where"),
    ],
)
def test_mistakes_name_their_line(load, topology, message):
    with pytest.raises(TilegradError, match=f"line 9: {message}"):
        load(6, network(topology))


def test_routes_across_a_large_mesh_are_manhattan_distances(load):
    topology = Topology(load(256, network("mesh, offchip: corners")))
    for source, target in itertools.product((0, 37, 255), range(1, 255, 3)):
        rows, columns = abs(source // 16 - target // 16), abs(source % 16 - target % 16)
        routes = topology.routes(f"pe{source}.sram", f"pe{target}.sram")
        if source != target:
            assert len(routes[0]) == rows + columns
            assert set(routes[0]).isdisjoint(routes[1])
        if source != target and not (rows and columns):  # the second route steps aside and back
            assert len(routes[1]) == rows + columns + 2


@pytest.mark.parametrize("seed", range(5))
def test_routes_match_a_search_of_all_paths(load, seed):
    whole = load(7, by_hand(itertools.combinations(range(7), 2)))
    chip = replace(whole, channels=tuple(random.Random(seed).sample(whole.channels[:-2], 18)))
    graph = nx.DiGraph(channel.name.split("->") for channel in chip.channels)
    for source, target in itertools.permutations(graph, 2):
        paths = ([f"{a}->{b}" for a, b in path] for path in nx.all_simple_edge_paths(graph, source, target))
        ranked = sorted(paths, key=lambda path: (len(path), path))
        expected = ranked[:1] + [path for path in ranked if set(path).isdisjoint(ranked[0])][:1]
        assert list(map(names, Topology(chip).routes(f"{source}.sram", f"{target}.sram"))) == expected
