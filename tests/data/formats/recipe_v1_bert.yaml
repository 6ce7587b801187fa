format_version: 1
model: bert
config: {layers: 1, hidden: 8, heads: 2, vocab: 11, positions: 6, token_types: 3, head: mlm, predictions: 2}
optimizer: none
