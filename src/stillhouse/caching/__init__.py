"""Computes nothing frozen twice: the teacher's rows and a frozen tower's features are kept on disk."""
