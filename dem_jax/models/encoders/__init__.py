"""Image encoders that have published weights."""
