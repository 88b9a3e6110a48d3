"""A run's folder and its terminal: what is written, and how it survives a kill."""
