"""Waiting for many requests at once, with no thread for each."""

import asyncio
import ctypes
import weakref
from collections.abc import Hashable
from itertools import count

from kerf import native


class Watcher:
    """As kerf_watcher."""

    def __init__(self) -> None:
        self._api, self._handle, descriptor = native.library(), ctypes.c_void_p(), ctypes.c_int32()
        self._api.kerf_watcher_create(self._handle, descriptor)
        weakref.finalize(self, self._api.kerf_watcher_destroy, self._handle).atexit = False
        self.descriptor = descriptor.value
        self._tags = (ctypes.c_uint64 * 256)()

    def watch(self, request: int, tokens: int, tag: int) -> None:
        self._api.kerf_request_watch(request, tokens, self._handle, tag)

    def take(self) -> list[int]:
        return self._tags[: self._api.kerf_watcher_take(self._handle, self._tags, len(self._tags))]


class _LoopWatcher:
    """Its loop keeps it alive. It has one watch for all who wait for the same thing."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._watcher, self._numbers = Watcher(), count()
        self._keys: dict[int, Hashable] = {}
        self._events: dict[Hashable, asyncio.Event] = {}
        loop.add_reader(self._watcher.descriptor, self._wake)

    def event_for(self, identity: Hashable, request: int, tokens: int) -> asyncio.Event:
        if (key := (identity, tokens)) not in self._events:
            self._watcher.watch(request, tokens, tag := next(self._numbers))
            self._keys[tag], self._events[key] = key, asyncio.Event()
        return self._events[key]

    def _wake(self) -> None:
        for tag in self._watcher.take():
            self._events.pop(self._keys.pop(tag)).set()


_OF_LOOP: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, _LoopWatcher]
_OF_LOOP = weakref.WeakValueDictionary()


async def until(identity: Hashable, request: int, tokens: int, timeout: float | None) -> None:
    """`identity` tells the request from a later one that has the same handle."""
    loop = asyncio.get_running_loop()
    watcher = _OF_LOOP.get(loop) or _OF_LOOP.setdefault(loop, _LoopWatcher(loop))
    try:
        async with asyncio.timeout(timeout):
            await watcher.event_for(identity, request, tokens).wait()
    except TimeoutError:
        return
