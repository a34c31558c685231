"""How floats become a quantized weight: rounding, GPTQ and smoothing."""
