"""Runs analyses in local worker processes or on a Dask cluster. `pipeline.create_pipeline` is the entry point."""
