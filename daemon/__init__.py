"""The command line, the PACS clients, the batch and triage."""
