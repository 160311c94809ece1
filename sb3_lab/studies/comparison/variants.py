"""The settings to compare: every combination of algorithms, named variants and varied values."""

import functools
import hashlib
import itertools
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sb3_lab.config.presets import preset
from sb3_lab.config.settings import Config
from sb3_lab.config.values import parse_pairs
from sb3_lab.errors import UserError
from sb3_lab.registry import get_algorithm_spec
from sb3_lab.runs.directory.loading import WarmStart

MAX_VARIANTS = 64
# These change how a run is computed or watched, but not the experiment that it is a sample of.
INCIDENTAL = frozenset(
    {"seed", "num_threads", "device", "vec_env", "compile", "eval_freq", "eval_episodes", "final_episodes", "reference"}
    | {"step_seconds", "max_overhead", "min_batch_rows", "max_env_instances"}
)

Choice = tuple[str, dict[str, Any]]  # a label and its changes


@dataclass(frozen=True)
class Variant:
    label: str
    config: Config
    start: WarmStart | None = None

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """All but the code that makes its runs what they are."""
        return self.config.as_dict() | {"seed": None} | ({"start": self.start.identity()} if self.start else {})


def compute_digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:10]


def get_code_label(digests: Mapping[str, str]) -> str:
    return compute_digest(digests)[:6]


def combine_variants(
    algos: Sequence[str],
    varied: Sequence[Sequence[str]],
    named: Sequence[Sequence[str]],
    shared: Mapping[str, Any],
    source: Mapping[str, Any],
) -> list[Variant]:
    """``varied`` holds ``[KEY, VALUE, ...]`` and ``named`` ``[NAME, KEY:VALUE, ...]``; ``source`` is for `preset`."""
    axes = [
        _parse_algorithms(algos),
        [(name, parse_pairs(pairs)) for name, *pairs in named],
        *map(_parse_values, varied),
    ]
    axes = [axis for axis in axes if axis]
    if (count := math.prod(map(len, axes))) > MAX_VARIANTS:
        raise UserError(f"That makes {count} variants, and {MAX_VARIANTS} is the most. To search settings, use tune.")
    variants = [_build_variant(choices, shared, source) for choices in itertools.product(*axes)]
    for label, times in Counter(variant.label for variant in variants).items():
        if times > 1:
            raise UserError(f"Two variants are called {label!r}. Drop or rename one.")
    return variants


def _parse_algorithms(algos: Sequence[str]) -> list[Choice]:
    names = [name for word in algos for name in word.split(",") if name]
    return [(_get_canonical_name(name) if len(names) > 1 else "", {"algo": name}) for name in names]


def _get_canonical_name(algo: str) -> str:
    spec = get_algorithm_spec(algo)  # None for auto, and for a user's, whose module is not imported yet
    return spec.name if spec else algo


def _parse_values(words: Sequence[str]) -> list[Choice]:
    key, *values = words
    if not values or ":" in key:
        raise UserError(f"--vary takes a setting and then its values, as in --vary gamma 0.9 0.99, not {key!r}.")
    return [(f"{key.removeprefix('env_kwargs.')}={value}", parse_pairs([f"{key}:{value}"])) for value in values]


def _build_variant(choices: Sequence[Choice], shared: Mapping[str, Any], source: Mapping[str, Any]) -> Variant:
    label = " ".join(part for part, _ in choices if part)
    changes = dict(shared) | {key: value for _, overrides in choices for key, value in overrides.items()}
    if "seed" in changes:
        raise UserError(f"seed={changes['seed']!r} is among the settings. Choose the seeds with --seeds and --seed.")
    try:
        start = WarmStart.of(changes.pop("trained_agent", None), changes.pop("layers", None))
        config = preset(str(changes.pop("algo")) if "algo" in changes else None, params=changes, **source)
    except UserError as error:
        raise UserError(f"{label}: {error}".removeprefix(": ")) from error
    return Variant(label or config.algo, config, start)
