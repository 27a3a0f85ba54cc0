"""Scores the model against a site's own grades."""
