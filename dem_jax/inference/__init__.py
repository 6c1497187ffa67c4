"""Tiled, streamed and distributed prediction, independent of the task."""
