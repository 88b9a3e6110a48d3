"""A model's answers as training data: inputs, the journal that makes the work resumable, and the filtered output."""
