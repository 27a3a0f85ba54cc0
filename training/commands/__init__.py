"""The `fundus-train` commands. Heavy imports are lazy, so that each command needs only its own libraries."""
