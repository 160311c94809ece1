"""Finding the settings of a space that the starting ones rule out, by building agents with them."""

from collections.abc import Mapping, Sequence
from typing import Any

from sb3_lab.common.utils.processes import free_finished_runs
from sb3_lab.config.settings import Config
from sb3_lab.studies.tuning.space import Dimension
from sb3_lab.studies.workers import build_agent


def check_buildable(config: Config) -> list[str]:
    """Return the switches that are set and that a user's own ``train`` would ignore."""
    return getattr(build_agent(config), "get_ignored_switches", list)()


def find_incompatible_settings(start: Config, dimensions: Sequence[Dimension]) -> dict[str, str]:
    """Return, with the reason, each setting that cannot take all of its values."""
    start = start.changed(vec_env="dummy")
    reasons: dict[str, str] = {}
    # Where every value works, as it usually does, a few builds that try many at once show it.
    for index in range(max(len(dimension.get_extremes()) for dimension in dimensions)):
        values = {
            dimension.name: dimension.get_extremes()[index]
            for dimension in dimensions
            if index < len(dimension.get_extremes())
        }
        if _get_build_error(start, {name: value for name, value in values.items() if name not in reasons}):
            for name in values.keys() - reasons.keys():
                if reason := _get_build_error(start, _add_enabling_switch(name, values[name], dimensions)):
                    reasons[name] = reason
    return {dimension.name: reasons[dimension.name] for dimension in dimensions if dimension.name in reasons}


def _add_enabling_switch(name: str, value: Any, dimensions: Sequence[Dimension]) -> dict[str, Any]:
    switch = next(dimension.when for dimension in dimensions if dimension.name == name)
    return {
        dimension.name: on
        for dimension in dimensions
        if dimension.name == switch
        for on in dimension.get_extremes()
        if on
    } | {name: value}


def _get_build_error(start: Config, changes: Mapping[str, Any]) -> str | None:
    try:
        ignored = changes.keys() & check_buildable(start.changed(changes))
    except Exception as error:  # the start can be built, so whatever a constructor raises is about the changes
        return " ".join(str(error).split()) or type(error).__name__
    finally:
        free_finished_runs()
    return "The algorithm's own train() would ignore it." if ignored else None
