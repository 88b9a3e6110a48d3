"""The cache's files, and a frozen encoder's features in them. The teacher's rows are teachers/cached.py's."""
