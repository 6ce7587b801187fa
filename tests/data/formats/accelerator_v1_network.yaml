# The keys that came after release 0.1.0. They only add to the format, so its version is the same.
format_version: 1
name: networked
clock: 1 GHz
offchip: {size: 1 GiB, bandwidth: 64 B/cycle, energy: 4 pJ/bit}
cores:
  pe:
    copies: 6
    array: {size: 8 x 8, energy: 0.4 pJ, fold_window: true}
    vector: {lanes: 8, energy: 1 pJ, products: false}
    memories:
      sram: {size: 256 KiB, bandwidth: 128 B/cycle, energy: 2 pJ/B}
network:
  topology: mesh
  between: [pe0, pe1, pe2, pe3, pe4, pe5]
  shape: 2 x 3
  bandwidth: 16 B/cycle
  energy: 1 pJ/B
  offchip: corners
  offchip_bandwidth: 32 B/cycle
  offchip_energy: 3 pJ/B
