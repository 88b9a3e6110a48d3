"""The loop, and the one module that builds and connects its parts."""
