"""Reproduction of the classical hard-exudate detector."""
