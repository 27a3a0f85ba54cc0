"""Tuning a bundle on a site's masks and grades. Only heads are trained, so every backbone stays as it was."""
