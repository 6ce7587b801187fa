# With the files beside it, every key of version 1. Later releases must read them as they are.
format_version: 1
description: A perceptron with adapters
model: mlp
config: {features: 1000, hidden: [8], classes: 3, activation: gelu_new, dropout: 0.25}
dims: {batch: 2}
seed: 1000
eager: false
lora: {rank: 2, alpha: 4, targets: [fc1]}
loss: cross_entropy
optimizer: {kind: adamw, lr: 0.002, betas: [0.8, 0.9], eps: 1.0e-6, weight_decay: 0.05, arithmetic: onnxruntime}
trainable: ["*.lora_*", "fc2.*"]
frozen: [fc2.bias]
clip_norm: 0.5
accumulate: 2
class_axis: 1
ignore_index: -1
output: logits
precision: bf16
