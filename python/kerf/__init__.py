"""Kerf shards a transformer over any number of devices, and runs it."""

from kerf.compiling import compile
from kerf.engine import Engine, load
from kerf.errors import Diagnostic, KerfError, QueueFull
from kerf.parallel import parallelize
from kerf.request import Request, State
from kerf.sharding import shard

__all__ = [
    "Diagnostic",
    "Engine",
    "KerfError",
    "QueueFull",
    "Request",
    "State",
    "compile",
    "load",
    "parallelize",
    "shard",
]
__version__ = "0.1.0"
