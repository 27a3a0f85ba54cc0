"""End-to-end procedures: fit a branch, fine-tune a bundle, export a bundle."""
