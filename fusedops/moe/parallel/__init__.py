"""Expert parallelism: each rank holds some of the experts, and brings tokens of its own."""
