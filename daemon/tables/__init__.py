"""Tables of results for analysis in other programs, with their data dictionaries."""
