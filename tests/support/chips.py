"""Small accelerators for tests, built from the records so that every figure is in plain sight."""

import math

from tilegrad.accelerator.records import Accelerator, Channel, Core, Datapath, Flow, Level, Memory, Port, Slot
from tilegrad.ops import Family

ALL_WORK = (Family.PRODUCT, Family.POOL, Family.REDUCTION, Family.ELEMENTWISE)


def chip(cores=1, sram_bytes=1 << 20, array=(4, 4), bandwidth=8, wiring="bus", offchip_bytes=1 << 30):
    """Cores with one fast memory each. `wiring` is "bus", "star" (a link a core), "chain", or "shared" (one memory)."""
    reads = tuple((slot, flow) for slot in Slot for flow in (Flow.TO_BELOW, Flow.TO_ABOVE))
    writes = tuple((slot, flow) for slot in Slot for flow in (Flow.FROM_BELOW, Flow.FROM_ABOVE))
    ports = (Port(4096, 1, reads), Port(4096, 1, writes))
    level = Level("sram", sram_bytes, tuple(Slot), tuple(range(len(array))), ports, 1e-12, 1e-12)
    datapath = Datapath(array, None, (), math.prod(array), 1e-12, 1e-12, (level,))
    homes = ["sram" if wiring == "shared" else f"core{number}.sram" for number in range(cores)]
    names = list(dict.fromkeys(homes))
    everyone = ("offchip", *names)
    if wiring in ("bus", "shared"):
        channels = [Channel("bus", everyone, everyone, bandwidth)]
    else:
        pairs = [("offchip", name) for name in names] if wiring == "star" else zip(everyone, names, strict=False)
        channels = [Channel(f"{a}->{b}", (a,), (b,), bandwidth) for pair in pairs for a, b in (pair, pair[::-1])]
    return Accelerator(
        f"{wiring} of {cores}",
        1e9,
        tuple(Core(f"core{number}", datapath, (home,) * 3, ALL_WORK) for number, home in enumerate(homes)),
        tuple(Memory(name, sram_bytes, 4096, 4096, False, 1e-12, 1e-12) for name in names),
        Memory("offchip", offchip_bytes, bandwidth, bandwidth, True, 1e-10, 1e-10),
        tuple(channels),
    )
