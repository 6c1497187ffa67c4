"""PyTorch twins of the built-in networks, the copying of weights into a twin, and `convert`."""
