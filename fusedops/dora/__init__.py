"""DoRA: the row norms of an adapted weight, and the composition of a layer's output."""
