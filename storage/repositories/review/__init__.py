"""Repositories of the review queue, claims, verdicts and review statistics."""
