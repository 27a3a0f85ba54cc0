"""The tables on the review site's Reports page."""
