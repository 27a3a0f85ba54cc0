"""Study reports, their messages to the record system, and the files that depend on a review."""
