"""Masked language models: RNA models, and BERT-style encoders of text or proteins."""
