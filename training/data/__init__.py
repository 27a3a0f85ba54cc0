"""Dataset readers, preprocessing, patch sampling and augmentation."""
