"""The part of `flash_attn.layers` that goes with the attention functions."""
