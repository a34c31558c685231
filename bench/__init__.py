"""The microbenchmark suite. Run it with `python -m bench --out DIR`."""
