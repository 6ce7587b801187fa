name: chip
offchip: {size: 1 MiB, bandwidth: 2 GB/s, energy: 20 pJ/bit}
cores:
  npu:
    array: {size: 4 x 4, energy: 1.5 pJ}
    memories:
      sram: {size: 1 KiB, bandwidth: 128 B/cycle, energy: 12 pJ/B}
