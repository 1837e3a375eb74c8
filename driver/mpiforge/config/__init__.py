"""Reads the variant files: targets, boards, sources, libraries and exports."""

from mpiforge.config.sources import Source
from mpiforge.config.targets import Target
from mpiforge.config.variants import Config

__all__ = ["Config", "Source", "Target"]
