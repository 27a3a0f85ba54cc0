"""Reproductions of the papers. The production trainer does not import them."""
