"""What `check` finds out about a run before it starts, as plain data, and how that is shown."""
