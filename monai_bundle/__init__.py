"""The segmentation model: RGB pixels in, probability and uncertainty maps out. Also a MONAI bundle directory."""
