"""Model folders, their shards and their quantization schemes, for every loader to read."""
