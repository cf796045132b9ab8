"""What tells a user why a compiled graph is slow or wrong."""
