"""Measures a program's training steps, for `run --report`."""
