"""Training of the image-level classifiers."""
