"""Detects changes to dicts without reading them, through CPython's ``PyDict_Watch``."""

import atexit
import ctypes
import functools
from collections.abc import Callable

from sb3_lab.engine.compiler.machine_code import Library

# The callback is machine code because CPython may call it with an exception pending, which a ctypes one would lose.
_CALLBACK_CODE = """
@change_count = global i64 0
define i32 @count_change(i32 %event, ptr %dict, ptr %key, ptr %value) {
  atomicrmw add ptr @change_count, i64 1 monotonic
  ret i32 0
}
"""


@functools.cache
def _register_watcher() -> tuple[int, ctypes.c_int64]:
    """Return its id, and the number of changes to all watched dicts."""
    library = Library(_CALLBACK_CODE)
    watcher_id = ctypes.pythonapi.PyDict_AddWatcher(ctypes.c_void_p(library.get_address("count_change")))
    # The closure keeps the machine code loaded for as long as CPython may call it.
    atexit.register(lambda: (ctypes.pythonapi.PyDict_ClearWatcher(watcher_id), library))
    return watcher_id, ctypes.c_int64.from_address(library.get_address("change_count"))


def cache_until_changed[Result](function: Callable[[], Result], dicts: list[dict]) -> Callable[[], Result]:
    """Return ``function``, memoized. Its result must depend only on which objects ``dicts`` hold."""
    watcher_id, change_count = _register_watcher()
    for each in dicts:
        ctypes.pythonapi.PyDict_Watch(watcher_id, ctypes.py_object(each))
    cached = functools.lru_cache(maxsize=1)(lambda _: function())
    return lambda: cached(change_count.value)
