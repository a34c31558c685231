"""Device code that the forward, backward and cache kernels share."""
