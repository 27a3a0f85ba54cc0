"""Runs a whole bundle on one photograph."""
