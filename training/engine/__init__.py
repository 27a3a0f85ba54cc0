"""The training loop, with its loss, checkpoints and weight averaging."""
