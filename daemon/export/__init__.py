"""Exports the archive's results and verdicts for research, without patient identifiers."""
