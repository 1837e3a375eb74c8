"""Resolves what a build needs, and plans it."""
