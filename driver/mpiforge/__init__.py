"""Builds, tests and indexes conda packages for distributed PyTorch over MPI."""
