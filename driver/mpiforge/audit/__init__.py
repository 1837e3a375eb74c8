"""Checks a package's compiled files against the machine that they are meant for."""
