"""`kerf.parallelize`: Kerf decides and verifies where data moves, and PyTorch computes."""
