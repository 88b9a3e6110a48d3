"""From files to the examples of each step. Nothing here imports torch."""
