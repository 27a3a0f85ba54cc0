"""Converts a file or a DICOM instance into the pixels of a colour fundus photograph, or rejects it with a reason."""
