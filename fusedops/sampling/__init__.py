"""Temperature, min-p, top-k and top-p with no sort."""
