"""Makes a student from a teacher: fewer layers, narrower feed-forward blocks, or both."""
