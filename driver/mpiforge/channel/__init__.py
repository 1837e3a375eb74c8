"""The local channel: its records and indexes, and installing from it."""

from mpiforge.channel.local import Channel
from mpiforge.channel.records import Record
from mpiforge.channel.repodata import Entry

__all__ = ["Channel", "Entry", "Record"]
