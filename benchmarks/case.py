"""What a benchmark suite is made of."""

import time
from collections.abc import Callable
from typing import Literal, NamedTuple

SECONDS = 0.4


class Contender(NamedTuple):
    """``measure`` does its own imports and warm-up, and returns a rate. It runs in the interpreter ``python``."""

    label: str
    measure: Callable[[], float]
    peer: bool = False
    python: Literal["main", "peers", "flappy"] = "main"


class Case(NamedTuple):
    name: str
    unit: str
    contenders: list[Contender]


def calls_per_second(call: Callable[[], object]) -> float:
    """After one call to warm up. Quick calls come in ever longer bursts, so that reading the clock costs nothing."""
    call()
    calls, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < SECONDS:
        for _ in range(burst := 1 + calls // 8):
            call()
        calls += burst
    return calls / elapsed
