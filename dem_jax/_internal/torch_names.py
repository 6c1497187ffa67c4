"""What PyTorch calls the variables of Flax's stock layers."""

TORCH_NAMES = {
    "kernel": "weight", "scale": "weight", "embedding": "weight", "negative_slope": "weight", "bias": "bias",
    "mean": "running_mean", "var": "running_var",
}  # fmt: skip
