"""Tests do not judge speed. Those marked `timed` print figures for benchmarks/scenarios.py."""

import json


def report(what, value, goal):
    """The figure should be at most `goal` on a quiet machine."""
    print("figure:", json.dumps([what, value, goal]))
