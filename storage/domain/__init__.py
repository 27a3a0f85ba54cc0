"""Value objects and enums shared by storage and the daemon. This package performs no I/O."""
