"""Marks for tests of what Windows or Wine lacks."""

import ctypes
import sys

import pytest

IS_WINE = sys.platform == "win32" and hasattr(ctypes.windll.ntdll, "wine_get_version")

# `torch.ones(3) == "a"`, for one, which throws and catches inside torch.
needs_cpp_exceptions = pytest.mark.skipif(IS_WINE, reason="under Wine 8 some C++ exceptions in torch corrupt the heap")
needs_fork = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="on Windows a signal from outside kills at once")
needs_links = pytest.mark.skipif(sys.platform == "win32", reason="on Windows a symbolic link needs a privilege")
