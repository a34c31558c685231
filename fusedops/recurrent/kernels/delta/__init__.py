"""The gated delta rule. launcher.py has the chunked form's equations and its kernels' order."""
