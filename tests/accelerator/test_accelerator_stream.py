"""Stream's and ZigZag's files. Expected values are worked by hand from their bits and picojoules."""

import pytest
from test_accelerator import route_names

from checkout import shared
from tilegrad import TilegradError, load_accelerator
from tilegrad.accelerator import Slot, Topology
from tilegrad.accelerator.edit import accelerator_fields, with_changes


def stream(relative):
    return load_accelerator(shared(f"third_party/stream/hardware_{relative}.yaml"))


def memory(bits, operands=("I1", "I2", "O")):
    allocation = [f"{operand}, {flow}" for operand in operands for flow in ("fh", "tl")]
    port = {"type": "read_write", "bandwidth_min": 8, "bandwidth_max": 64, "allocation": allocation}
    return {"size": bits, "r_cost": 8, "w_cost": 16, "operands": operands, "ports": [port], "served_dimensions": ["D1"]}


def core(size, **memories):
    return {"memories": memories, "operational_array": {"dimensions": ["D1"], "sizes": [size], "unit_energy": 1}}


def test_every_file_loads_with_unique_names_and_routes():
    folder = shared("third_party")
    paths = [path for pattern in ("stream/hardware_*/*.yaml", "zigzag/*.yaml") for path in folder.glob(pattern)]
    paths = [path for path in paths if ".mapping" not in path.name]
    assert len(paths) >= 15
    for path in paths:
        chip = load_accelerator(path)
        assert accelerator_fields(with_changes(chip, {"offchip.size": "1 GiB"}))["offchip.size"] == "1 GiB"
        if chip.name == "simba_package":  # only some of its chiplets reach off-chip memory
            assert "The off-chip links offchip->core1" in " ".join(with_changes(chip, {"cores.count": 1}).notes)
        for variant in (chip, *(with_changes(chip, {"cores.count": count}) for count in (1, 7))):
            names = [part.name for part in (*variant.cores, *variant.memories, *variant.channels)]
            assert len(set(names)) == len(names), path
            topology = Topology(variant)
            for home in {home for each in variant.cores for home in each.homes}:
                assert topology.routes(home, "offchip") and topology.routes("offchip", home), path


@pytest.mark.parametrize("year", [2025, 2026])
def test_quad_core(year):
    chip = stream(f"{year}/tpu_like_quad_core")
    sram = chip.memories[0]
    assert (sram.name, sram.capacity_bytes, sram.read_bytes_per_cycle) == ("core0.sram_2MB", 2**21, 256)
    assert sram.read_j_per_byte * 1e12 == pytest.approx(416.16 / 256)
    assert (chip.offchip.capacity_bytes, chip.offchip.single_port) == (1_250_000_000, True)
    assert len({each.datapath for each in chip.cores[:4]}) == 1
    assert route_names(chip, "core0.sram_2MB", "core1.sram_2MB") == [["bus0"], ["core0->core1"]]
    datapath = chip.cores[0].datapath
    assert (datapath.operand_precision, datapath.accumulator_bytes) == (("int8", 4) if year == 2026 else (None, None))


def test_shared_memories_and_families():
    chip = stream("2026/tpu_v7_ironwood")
    assert [each.name for each in chip.memories] == ["core3.vmem", "core7.vmem", "core11.vmem", "core15.vmem"]
    assert {each.homes for each in chip.cores[:3]} == {("core3.vmem",) * 3}
    assert [each.families for each in chip.cores[1:3]] == [("product",), ("pool", "reduction", "elementwise")]
    assert route_names(chip, "core3.vmem", "core11.vmem") == [["core3->core7", "core7->core15", "core15->core11"]]


def test_two_homes_of_one_core():
    chip = load_accelerator(shared("third_party/zigzag/meta_prototype.yaml"))
    assert chip.cores[0].homes == ("core0.sram_1MB_A", "core0.sram_1MB_W", "core0.sram_1MB_A")
    assert route_names(chip, "core0.sram_1MB_A", "core0.sram_1MB_W") == [["core0:local"]]


def test_inline_cores_link_energy_and_sustained_rate():
    chip = load_accelerator(
        {
            "cores": {0: core(4, sram=memory(8192)), 1: core(0, dram=memory(2**30))},
            "offchip_core_id": 1,
            "core_connectivity": [{"cores": [0, 1], "bandwidth": 32, "unit_energy_cost": 12}],
            "bandwidth": {1: {"ceiling": 48, "contiguous": 40}},
        }
    )
    assert chip.channels[0].j_per_byte * 1e12 == pytest.approx(3)
    assert chip.offchip.read_bytes_per_cycle == 5


def test_weights_that_skip_the_sram_are_staged_there():
    chip = load_accelerator(core(4, sram=memory(8192, ["I1", "O"]), dram=memory(2**30)))
    assert chip.cores[0].datapath.levels[0].slots == tuple(Slot)
    assert any("I2" in note and "staged in sram" in note for note in chip.notes)


def test_unsupported_cores_are_refused_by_name():
    good = core(4, sram=memory(8192), dram=memory(2**30))
    for change, message in [
        ({"type": "aie2.compute"}, "aie2"),
        ({"operational_array": good["operational_array"] | {"is_imc": True}}, "in-memory compute"),
        ({"memories": {"sram": memory(8) | {"auto_cost_extraction": True}}}, "CACTI"),
        ({"memories": {"sram": memory(8)}}, "one core of a Stream accelerator, with no off-chip memory"),
    ]:
        with pytest.raises(TilegradError, match=message):
            load_accelerator(good | change)
