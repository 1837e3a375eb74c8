"""Copies files to the hosts. Agents import `manifest`, so this module imports nothing."""
