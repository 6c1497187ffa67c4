"""The public functions that look up a task and call the engines."""
