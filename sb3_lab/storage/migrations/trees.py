"""The trees of older models and checkpoints, in the current format and with the current names."""

from typing import Any

import numpy as np

from sb3_lab.common.spaces.agent import AdaptedAlgorithm
from sb3_lab.storage.attributes import get_declared_names, list_undeclared
from sb3_lab.storage.migrations.networks import rebuild_for_checkpoint
from sb3_lab.storage.migrations.renames import (
    LEGACY_DEFAULTS,
    REMOVED_ATTRIBUTES,
    RENAMED_ATTRIBUTES,
    RENAMED_LAYER_ATTRIBUTES,
    RENAMED_LAYERS,
)


def upgrade_model(cls: type, stored: dict[str, Any]) -> dict[str, Any]:
    stored = _upgrade_attributes(cls, {"objects": {}, "optimizers": {}} | stored)
    declared = get_declared_names(cls)
    defaults = {name: value for name, value in LEGACY_DEFAULTS.items() if name in declared}
    return stored | {"attributes": defaults | stored["attributes"]}


def upgrade_checkpoint(agent: AdaptedAlgorithm, state: dict[str, Any]) -> dict[str, Any]:
    """This also rebuilds the networks of ``agent``, if ``state`` has weights for an earlier release's."""
    added_in_version_2: dict[str, Any] = {
        "objects": {},
        "optimizers": {},
        "in_progress": {},
        "unsaved": [],
        "networks": None,
    }
    state = _upgrade_attributes(type(agent), added_in_version_2 | state)
    if state["environment"] is not None:
        state["environment"] = _upgrade_stack(state["environment"], agent.nested_observation_space is not None)
    return rebuild_for_checkpoint(agent, state)


def _upgrade_attributes(cls: type, stored: dict[str, Any]) -> dict[str, Any]:
    declared, undeclared = get_declared_names(cls), stored.get("undeclared", ())
    renames = {old: new for old, new in RENAMED_ATTRIBUTES.items() if new in declared and old not in undeclared}
    removed = REMOVED_ATTRIBUTES.difference(undeclared)
    for key in stored.keys() & {"attributes", "objects", "parts", "in_progress"}:
        stored[key] = {renames.get(name, name): value for name, value in stored[key].items() if name not in removed}
    # Before version 3, files did not record which attributes were declared.
    return {"undeclared": list_undeclared(cls, [*stored["attributes"], *stored.get("parts", ())])} | stored


def _upgrade_stack(stack: list[Any], is_nested: bool) -> list[Any]:
    layers: list[Any] = []
    for index, (name, state, *notes) in enumerate(stack):
        # Version 1 has no notes, and lists the wrappers that read masks and flatten a Tuple.
        if not notes and (name == "MaskInInfo" or (name == "FlattenObservation" and is_nested and index <= 1)):
            continue
        name = RENAMED_LAYERS.get(name, name)
        if name == "DummyVecEnv" and state and "lanes" in state:
            state = state | {"lanes": [_upgrade_stack(inner, is_nested) for inner in state["lanes"]]}
        elif name == "Monitor" and not notes and isinstance(state["rewards"], np.ndarray):
            state = state | {"rewards": state["rewards"].tolist()}
        elif state and (renames := RENAMED_LAYER_ATTRIBUTES.get(name)):
            state = {renames.get(key, key): value for key, value in state.items()}
        layers.append([name, state, notes[0] if notes else {}])
    return layers
