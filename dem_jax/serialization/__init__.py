"""Model files and the provenance tags of outputs."""
