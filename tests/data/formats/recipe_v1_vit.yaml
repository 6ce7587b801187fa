format_version: 1
model: vit
config: {layers: 1, hidden: 8, heads: 2, image: 8, patch: 4, channels: 1, classes: 5}
loss: none
