"""Kerf shards a transformer over any number of devices, and runs it."""

from kerf.engine import Engine, load
from kerf.errors import KerfError
from kerf.sharding import shard

__all__ = ["Engine", "KerfError", "load", "shard"]
__version__ = "0.1.0"
