"""Sends a channel's packages to folders, buckets and hosted services."""
