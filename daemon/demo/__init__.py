"""A batch run on synthetic studies, against an in-process PACS."""
