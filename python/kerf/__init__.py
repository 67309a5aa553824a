"""Kerf shards a transformer over any number of devices, and runs it."""

from kerf.compiling import compile
from kerf.engine import Engine, Stats
from kerf.errors import Diagnostic, KerfError, QueueFull
from kerf.loading import load
from kerf.parallel import parallelize
from kerf.request import Logprob, Request, State
from kerf.sharding import shard

__all__ = [
    "Diagnostic",
    "Engine",
    "KerfError",
    "Logprob",
    "QueueFull",
    "Request",
    "State",
    "Stats",
    "compile",
    "load",
    "parallelize",
    "shard",
]
__version__ = "0.1.0"
