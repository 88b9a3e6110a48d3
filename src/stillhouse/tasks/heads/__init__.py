"""Classifiers, regressors, taggers and embedding models: the tasks that `model.head` chooses."""
