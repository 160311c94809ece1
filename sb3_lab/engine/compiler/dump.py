"""Formats a schedule as text, for debugging."""

import collections
from collections.abc import Sequence

from sb3_lab.engine.compiler.forks import Fork
from sb3_lab.engine.compiler.steps import Check, IndexedCopy, Loop, Matmul, Pack, Step, TorchCall
from sb3_lab.engine.compiler.views import IOTA, Storage, View


def format_schedule(steps: Sequence[Step], forks: Sequence[Fork], arena_size: int) -> str:
    """Storages are named ``x0``, ``x1``... if they are external, and ``t0``, ``t1``... if they are temporary."""
    numbers: dict[str, dict[Storage, int]] = {"x": {}, "t": {}}

    def format_storages(views: list[View]) -> str:
        names = []
        for storage in dict.fromkeys(view.storage for view in views if view.storage is not IOTA):
            prefix = "t" if storage.memory is None else "x"
            names.append(f"{prefix}{numbers[prefix].setdefault(storage, len(numbers[prefix]))}")
        return " ".join(names)

    fallbacks = collections.Counter(_format_step(step) for step in steps if isinstance(step, TorchCall))
    lines = [f"Schedule: steps={len(steps)}, fallbacks={fallbacks.total()}, temporary_bytes={arena_size}"]
    for index, step in enumerate(steps):
        # A temporary that is new here is produced by this step.
        inputs = format_storages([v for v in step.reads if v.storage.memory is not None or v.storage in numbers["t"]])
        lines.append(f"{index:4} {_format_step(step)} ({inputs}) -> ({format_storages(step.writes)})")
    lines += [f"Fork: steps {a.start}-{a.stop - 1} beside {b.start}-{b.stop - 1}" for a, b in forks]
    return "\n".join(
        [*lines, *(f"Fallback x{count}: {text.removeprefix('torch ')}" for text, count in fallbacks.items())]
    )


def _format_step(step: Step) -> str:
    match step:
        case Loop():
            return f"loop {list(step.shape)} {' '.join(step.operators)}"
        case Matmul():
            options = " bfloat16" * step.is_paired + " packed" * bool(step.packed)
            return f"matmul {list(step.left.shape)} @ {list(step.right.shape)}{options}"
        case Pack():
            return f"pack {list(step.source.shape)}"
        case IndexedCopy():
            return f"{step.mode} {list(step.indices.shape)} axis={step.axis}"
        case Check():
            return f"check {step.message!r}"
        case TorchCall():
            return f"torch {step.call.operator.__name__}: {step.reason}"
