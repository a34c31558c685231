"""The decoder, built from blocks that own their checkpoint names, sharding and cache shape."""
