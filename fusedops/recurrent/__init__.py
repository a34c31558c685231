"""Linear attention: the gated delta rule, the causal convolution and the gated RMSNorm."""
