"""Clinical measurements of a segmentation."""
