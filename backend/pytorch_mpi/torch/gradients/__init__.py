"""Compressed gradients for DistributedDataParallel. docs/reference/gradients.md has the method."""
