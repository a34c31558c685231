"""The names under which checkpoints store a decoder's modules."""

# For each name of an MoE block, its experts' gate, up and down projections.
SEPARATE_EXPERTS = {
    "mlp": ("gate_proj", "up_proj", "down_proj"),
    "block_sparse_moe": ("w1", "w3", "w2"),
}
