"""The one-page report of each study: its content, its PDF, and when a new version is issued."""
