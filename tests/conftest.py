"""Keeps the tests off the screen, on one thread each, and away from stale or personal caches."""

import gc
import os
import signal
import sys

from tests.kernel_files import ROOT, kernel_sources_digest
from tests.systems import IS_WINE

CACHE = ROOT / ".test_cache"
os.environ.setdefault("NUMBA_CACHE_DIR", str(CACHE / "numba" / kernel_sources_digest()))
os.environ.setdefault("SB3_LAB_CACHE", str(CACHE))
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# A shell starts background jobs deaf to Ctrl-C, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if IS_WINE:
    vars(sys.modules["_winapi"]).pop("CopyFile2", None)  # Wine 8 aborts in it, and shutil has a fallback
# A forked child that collected an earlier test's EnvPool would join threads that it does not have, and crash.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=gc.freeze)
