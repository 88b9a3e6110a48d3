"""Hugging Face models: finding, loading and adapting them, and reaching their heads and vocabularies."""
