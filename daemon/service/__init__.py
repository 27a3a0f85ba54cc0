"""The long-running service: lifecycle, scheduler, preflight checks and bundle registry."""
