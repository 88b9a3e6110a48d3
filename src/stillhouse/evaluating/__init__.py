"""What `eval` adds to validation: a row for each prediction, models that are asked as `label` asks, and a judge."""
