"""Structured pruning: makes a student from its teacher by cutting tokens, neurons, heads, experts and layers."""
