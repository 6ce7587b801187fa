# Every key of version 1, for the workload mlp on systolic_quad. Later releases must read this file as it is.
format_version: 1
tuning:
  compute_weight: 1000
  most_cores: 2
  band_share: 0.25
  costly_fusion: false
  weight_gradients_first: true
  prefetch_share: 0.5
  staging_share: 0.0625
nodes:
  default: {cores: [0, 1]}
  Relu: {cores: [core2, core3]}
  fc1: {cores: [core2, core3], split: {K: "*"}, sub_tiles: {C: 4}}
  fc3: {cores: core1, sub_tiles: {K: all}}
groups:
  - [fc1, act1]
recompute: [act2, "act1:relu"]
