"""Image analysis of one photograph. It runs in worker processes, which receive no DICOM header."""
