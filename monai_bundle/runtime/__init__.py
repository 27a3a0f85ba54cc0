"""Process utilities that the daemon and the trainer share."""
