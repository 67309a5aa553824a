"""The entry points by which pip puts the compiled commands on the PATH."""

import os
import signal
import sys
from functools import partial

from kerf.errors import KerfError
from kerf.tools import find_tool


def _become(name: str) -> str:
    """Returns only a message of failure."""
    # Python ignores these, and a program that takes its place would too.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        path = str(find_tool(name))
        os.execv(path, [path, *sys.argv[1:]])
    except (KerfError, OSError) as error:
        return f"{name}: error: {error}"


bench = partial(_become, "kerf-bench")
compile_ = partial(_become, "kerf-compile")
diff = partial(_become, "kerf-diff")
merge = partial(_become, "kerf-merge")
opt = partial(_become, "kerf-opt")
run = partial(_become, "kerf-run")
translate = partial(_become, "kerf-translate")
