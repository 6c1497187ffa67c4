"""The harness that times a Flax network against its PyTorch twin."""
