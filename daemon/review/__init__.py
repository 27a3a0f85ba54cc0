"""The review site: the queue, the case viewer, verdicts, reports and the JSON API."""
