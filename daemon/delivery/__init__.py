"""Delivery of results and verdict reports to a PACS, and confirmation of their storage."""
