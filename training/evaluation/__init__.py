"""Metrics, and reports of a bundle or a branch on labelled images."""
