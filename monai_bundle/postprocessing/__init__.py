"""Converts network outputs into masks."""
