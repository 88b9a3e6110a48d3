"""What a run shows of itself: the report, the model card and the trackers. Only `samples` needs torch."""
