"""Health and metrics endpoints, the systemd watchdog, drift detection and the summary of each batch run."""
