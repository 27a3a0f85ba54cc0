"""Transport policies shared by every connection to another system."""
