format_version: 1
model: llama
config: {layers: 1, hidden: 8, heads: 2, kv_heads: 1, ffn: 12, vocab: 11, positions: 6, rope_theta: 500, tied: true}
lora: 2
