"""Turns the mask edits that come with a verdict into corrected masks, measurements and files."""
