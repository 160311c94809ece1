"""`compare_runs`: from configs, or runs that exist, to one table and one plot."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, InstanceOf

from sb3_lab.config.arguments import FirstSeed, WorkerCount, validate_arguments
from sb3_lab.config.fields import Count, CountOrZero, one_of
from sb3_lab.config.imports import get_reference
from sb3_lab.config.instance_limit import apply_instance_limit
from sb3_lab.config.saved import read_config
from sb3_lab.config.settings import Config
from sb3_lab.errors import UserError, format_suggestion
from sb3_lab.runs.directory.loading import WarmStart
from sb3_lab.studies.comparison.load_runs import check_comparable, read_groups
from sb3_lab.studies.comparison.reference import add_reference
from sb3_lab.studies.comparison.report import Comparison, write_report
from sb3_lab.studies.comparison.results import Group
from sb3_lab.studies.comparison.training import train_groups
from sb3_lab.studies.comparison.variants import Variant
from sb3_lab.studies.workers import WorkerPool

# Environment i of a run is seeded with seed + i, so runs with consecutive seeds would share most of their episodes.
SEED_SPACING = 10_000
Variants = Annotated[
    Annotated[Mapping[str, InstanceOf[Config]], Field(min_length=1)]
    | Annotated[list[Path], Field(min_length=1)]
    | Path,
    one_of("a dict from names to configs, such as {'plain': sb3_lab.preset('dqn', env)}, or a list of run folders"),
]


@validate_arguments
def compare_runs(
    variants: Variants,
    *,
    seeds: Annotated[Count, Field(le=1000)] = 5,
    workers: WorkerCount | None = None,
    log_folder: Path = Path("logs"),
    seed: FirstSeed = 0,
    warm_start: Mapping[str, str | Path] | None = None,
    layers: Mapping[str, str] | None = None,
    output: Path | None = None,
    by_return: bool = False,
    reference: str | Callable[..., Any] | None = None,
    max_cost: FiniteFloat | None = None,
    cluster: Any = None,
    trust: Sequence[Any] = (),
    verbose: CountOrZero = 1,
) -> Comparison:
    """Train each config on several seeds, and rank them. Existing runs of the same settings and code are reused.

    :param variants: Configs by name; or run directories, or their parents, to read without training.
    :param seeds: The number of seeds. They start at ``seed``, and replace the configs' own.
    :param workers: Runs at a time; by default one per core. A single worker is this process.
    :param log_folder: Results go to ``log_folder/compare/ENV``.
    :param output: A separate output directory for the two CSV files and the plot.
    :param warm_start: Maps a variant's name to the run directory, model file or shipped agent with its initial weights.
    :param layers: Maps a variant's name to a string. Only layers whose name contains it are transferred.
    :param by_return: Rank by return even if the game has its own metric.
    :param reference: Your controller, as for `train_run`; by default that of the configs. It plays each run's
        evaluation episodes, and each row gains its paired difference to it.
    :param max_cost: The cost limit of the ranking, and of each variant that supports ``max_cost`` and sets none.
    :param cluster: A ``distributed.Client`` or a Dask scheduler's address, whose workers train the runs.
    :param trust: Your modules that existing runs may import, to make their environment for ``reference``.
    """
    log_folder = log_folder.expanduser()
    if isinstance(variants, Mapping):
        check_comparable(list(variants.values()))
        sources, layers = warm_start or {}, layers or {}
        for name in {*sources, *layers} - variants.keys():
            raise UserError(f"There is no variant {name!r} to warm-start.{format_suggestion(name, variants)}")
        reference = _select_reference(variants.values(), reference)
        named = [
            Variant(
                name, _prepare_config(config, reference, max_cost), WarmStart.of(sources.get(name), layers.get(name))
            )
            for name, config in variants.items()
        ]
        run_seeds = [seed + SEED_SPACING * index for index in range(seeds)]
        groups = train_groups(named, run_seeds, log_folder, workers, verbose, reference, cluster)
    else:
        groups = read_groups([variants] if isinstance(variants, Path) else variants)
        if reference:
            trusted = [*trust, reference.partition(":")[0]] if isinstance(reference, str) else trust
            with WorkerPool(1) as pool:
                groups = add_reference([_load_trusted_config(group, trusted) for group in groups], reference, pool)
    return write_report(groups, log_folder, output, by_return, max_cost)


def _prepare_config(config: Config, reference: Any, max_cost: float | None) -> Config:
    if max_cost is not None and getattr(config, "max_cost", max_cost) is None:
        config = config.changed(max_cost=max_cost)
    return apply_instance_limit(config.changed(reference=reference if config.demonstrations else None))


def _select_reference(configs: Collection[Config], reference: Any) -> Any:
    """Return the controller itself, so that a wrong name is an error before any training."""
    named = {config.reference: config for config in configs if config.reference}
    if reference is None and len(named) > 1:
        raise UserError(f"The variants have different references ({', '.join(named)}). Choose one with --reference.")
    config = next(iter(named.values() or configs))
    return get_reference(config.pinned().changed(reference=reference) if reference else config)


def _load_trusted_config(group: Group, trust: Sequence[Any]) -> Group:
    return dataclasses.replace(group, config=read_config(group.runs[0].folder.config, trust, for_playing=True))
