"""Other libraries' call signatures, on our ops."""
