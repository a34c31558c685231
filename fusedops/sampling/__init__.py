"""Temperature, min-p, top-k and top-p in one kernel."""
