"""The batch run: study discovery, retrieval, filtering and analysis."""
