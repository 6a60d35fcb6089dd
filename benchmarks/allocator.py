"""glibc reads its allocator's settings when a process starts, so each setting gets a process."""

import multiprocessing
import os
import platform
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from timing import start_threads

IS_GLIBC = platform.libc_ver()[0] == "glibc"
DEFAULT = ""
# Without the last, the slivers that alignment cuts off keep a freed block from being used again.
RECYCLING = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4000000000:glibc.malloc.tcache_count=0"


def under(tunables: str, threads: int, function: Callable[..., Any], *args: Any) -> Any:
    os.environ["GLIBC_TUNABLES"] = tunables
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_threads, (threads,)) as process:
        return process.submit(function, *args).result()
