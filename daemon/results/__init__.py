"""Builds the result files of a photograph from its analysis and its DICOM header."""
