format_version: 1
model: gpt2
config: {layers: 1, hidden: 8, heads: 2, ffn: 12, vocab: 11, positions: 6, dropout: 0, activation: relu, epsilon: 1.0e-6}
dims: {batch: 2, seq: 4}
eager: true
optimizer: lamb
