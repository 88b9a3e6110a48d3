"""Whisper: recordings and their transcripts."""
