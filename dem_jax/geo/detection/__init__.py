"""Inferences about an input, as pure functions."""
