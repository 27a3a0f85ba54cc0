"""Renders photographs and outlines for people: the review site and the study report share it."""
