"""Reads spreadsheets of labels, for both validation and training."""
