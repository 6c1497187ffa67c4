"""Convolutions written for XLA:CPU."""
