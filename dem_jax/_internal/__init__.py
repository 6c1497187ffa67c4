"""Plumbing: files, outputs, imports, downloads, notices, progress, signals and text."""
