"""What a quantized weight is: layouts, packing, sharding and stored forms, in plain PyTorch."""
