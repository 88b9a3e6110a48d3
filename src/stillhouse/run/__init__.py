"""A run's folder and its terminal: what is written, and how it survives a kill."""

VERSION = 1  # of run.json, and of the rows of metrics.jsonl, skipped.jsonl and cut.jsonl
