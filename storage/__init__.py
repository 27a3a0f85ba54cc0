"""Persistence: the database, the file archive and the DICOM objects that fundusd creates."""
