"""Runs PEFT's adapters on fusedops. `patch` and `from_quantized` use it; it has no public names."""
