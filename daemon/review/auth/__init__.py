"""Authentication, authorisation and account administration."""
