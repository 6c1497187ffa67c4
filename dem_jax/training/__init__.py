"""One loop, step, checkpoint and input pipeline for every task."""
