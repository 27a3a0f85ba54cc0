"""Converts DICOM objects into the images and overlays that the viewer draws."""
