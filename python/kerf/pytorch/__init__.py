"""From a PyTorch module to model IR, op for op. `--kerf-raise` then finds the idioms in it."""
