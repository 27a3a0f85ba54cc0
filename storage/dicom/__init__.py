"""Builders of the DICOM objects that fundusd writes."""
