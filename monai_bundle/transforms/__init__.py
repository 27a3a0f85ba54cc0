"""Geometry and preprocessing, shared by training and inference."""
