"""The base of the C API's structs, which begin with their own size."""

import ctypes
from typing import Any

from kerf.errors import KerfError


class Struct(ctypes.Structure):
    def __init__(self, **fields: Any) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **fields)
        for name, value in fields.items():
            # ctypes would wrap an integer that does not fit.
            if type(kept := getattr(self, name)) is int and kept != value:
                raise KerfError(f"{name} is out of range: {value}")
