# Every key of version 1. Later releases must read this file as it is.
format_version: 1
name: every_key
description: Two matrix cores, a vector core and a GPU
clock: 2 GHz
static_power: 250 mW
offchip:
  size: 2 GiB
  read_bandwidth: 64 GB/s
  write_bandwidth: 256 Gb/s
  single_port: false
  read_energy: 4 pJ/bit
  write_energy: 40 pJ/B
  efficiency: 0.8
shared_memories:
  l2: {size: 2 MB, bandwidth: 128 B/cycle, energy: 8 pJ/B, holds: [inputs, weights, outputs], granule: 4 B}
cores:
  matrix:
    copies: 2
    takes: [product]
    array:
      size: 8 x 4
      dataflow: [K, {FX: 2, C: 2}]
      systolic: [2]
      energy: 1.5 pJ
      accumulator: 32 bit
    rates: {fp32: 0.5, fp16: 1}
    memories:
      registers: {level: 1, size: 16 B, holds: weights, spans: [], energy: 0.1 pJ/B}
      sram: {level: 2, size: 2 MiB, bandwidth: 64 B/cycle, single_port: true, energy: 2 pJ/B}
  simd:
    vector: {lanes: 1000, energy: 0.5 pJ}
    uses: l2
  gpu:
    count: 4
    array: {size: [4, 4], energy: 1 pJ}
    launch: 2 us
    efficiency: {fp32: 0.9}
    thread_blocks:
      half_rate_tile: {fp32: 16}
      prologue: {fp32: 8}
      convolution_speed: {fp32: 0.75}
      winograd_speed: {fp32: 1.25}
      bandwidth_share: {matmul: 1, convolution: 0.5, reduction: 0.25}
    uses: l2
links:
  - {between: [matrix, l2], bandwidth: 32 B/cycle, energy: 1 pJ/B}
buses:
  - {between: [matrix, l2, offchip], bandwidth: 32 GB/s, energy: 3 pJ/B}
