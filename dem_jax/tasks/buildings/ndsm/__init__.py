"""Heights above the ground, from a surface model."""
