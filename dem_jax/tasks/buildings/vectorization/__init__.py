"""Converts predicted probabilities to regularized polygons."""
