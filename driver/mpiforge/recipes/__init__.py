"""Reads recipes through rattler-build."""
