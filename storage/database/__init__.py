"""Database connections, locks, schema revisions and snapshots."""
