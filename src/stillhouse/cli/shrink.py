"""The `shrink` command."""
