import gc
import importlib
import re
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core import caching
from numba.core.dispatcher import Dispatcher

from sb3_lab_envs.jit import helper, njit
from tests.kernel_files import KERNEL_FILES, ROOT, SOURCES


def test_the_key_of_the_tests_cache_covers_every_file_with_a_kernel():
    for path in SOURCES:
        if re.search(r"^@", path.read_text(encoding="utf-8"), re.MULTILINE):
            importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("envs."))
    gc.unfreeze()  # an earlier test's web server hides what was there from the collector
    kernels = [item for item in gc.get_objects() if issubclass(type(item), Dispatcher)]
    files = {Path(kernel.py_func.__code__.co_filename).resolve() for kernel in kernels} & set(SOURCES)
    assert len(files) > 20
    assert files <= set(KERNEL_FILES)


def test_a_kernel_runs_where_no_cache_can_be_written(monkeypatch):
    def read_only(locator):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", read_only)
    assert njit()(lambda number: number + 1)(2) == 3


def test_no_kernel_uses_numbas_default_cache():
    assert [path.name for path in SOURCES if "cache=True" in path.read_text(encoding="utf-8")] == []


def test_concurrent_writers_cannot_swap_each_others_code(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    cache_file = njit()(lambda number: number + 1)._cache._cache_file
    with monkeypatch.context() as patch:  # both writers read the index while it is empty
        patch.setattr(cache_file, "_load_index", dict)
        cache_file.save(("int64", "older CPU"), "older code")
        index_of_older = Path(cache_file._index_path).read_bytes()
        cache_file.save(("int64", "newer CPU"), "newer code")
    Path(cache_file._index_path).write_bytes(index_of_older)  # and the first writer's index lands last
    assert cache_file.load(("int64", "older CPU")) == "older code"


@helper
def halve(number):
    if number < 0:
        raise ValueError("number is negative")
    return number // 2


@helper
def sum_halves(values):
    return halve(values[0]) + halve(values[1]) + halve(7)


def test_nested_helpers_specialize_by_type_and_propagate_exceptions():
    kernel = numba.njit(lambda values: sum_halves(values))
    assert [repr(kernel(np.array([5, 9], dtype))) for dtype in (int, float)] == ["9", "9.0"]
    assert sum_halves([5, 9]) == 9
    with pytest.raises(ValueError, match="number is negative"):
        kernel(np.array([5, -1]))
