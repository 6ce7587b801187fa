format_version: 1
model: resnet
config: {depth: 18, image: 32, channels: 1, width: 2, classes: 5}
optimizer: {kind: sgd, lr: 0.1, momentum: 0.9, dampening: 0, nesterov: true}
