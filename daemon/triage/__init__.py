"""The rules that decide which photographs and cases are queued for review."""
