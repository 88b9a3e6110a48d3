"""`stillhouse demo`."""
