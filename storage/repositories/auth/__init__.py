"""Repositories of accounts, API tokens, login sessions and the audit log."""
