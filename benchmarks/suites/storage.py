"""Saving and loading models, replay buffers and checkpoints, beside Stable-Baselines3."""

import functools
import os
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.case import Case, Contender, calls_per_second

TRANSITIONS = 4_000
N_ENVS = 8


def _agent(ours: bool, pixels: bool) -> Any:
    import stable_baselines3

    import sb3_lab

    learner = sb3_lab.DQN if ours else stable_baselines3.DQN
    if pixels:  # a full buffer of real frames, and no update
        env = sb3_lab.make_vec_env("FlappyBirdPixels-v0", N_ENVS, seed=0)
        return learner("CnnPolicy", env, buffer_size=TRANSITIONS, learning_starts=TRANSITIONS).learn(TRANSITIONS)
    env = sb3_lab.make_vec_env("CartPole-v1", seed=0)
    return learner("MlpPolicy", env, policy_kwargs={"net_arch": [256, 256]}).learn(200)


def measure(ours: bool, buffer: bool, loading: bool) -> float:
    agent = _agent(ours, pixels=buffer)
    save, load = (agent.save_replay_buffer, agent.load_replay_buffer) if buffer else (agent.save, type(agent).load)
    with tempfile.TemporaryDirectory() as folder:
        save(path := Path(folder, "saved"))
        return calls_per_second(functools.partial(load if loading else save, path)) * (TRANSITIONS if buffer else 1)


def stopping_and_resuming(ours: bool, transitions: int, fsync: bool = False) -> float:
    """Ours writes, syncs and restores a whole checkpoint. SB3 keeps the model and the buffer, synced with ``fsync``."""
    import stable_baselines3

    import sb3_lab
    from sb3_lab.storage.archive import read_archive, write_archive

    learner, env = (sb3_lab if ours else stable_baselines3).DQN, sb3_lab.make_vec_env("FlappyBird-v0", 128, seed=0)
    agent = learner("MlpPolicy", env, buffer_size=transitions, learning_starts=transitions - 1_000).learn(transitions)

    def round_trip(model: Path, rest: Path) -> None:
        if ours:
            write_archive(rest, "checkpoint", agent.get_state())
            state = read_archive(rest, "checkpoint", mapped=True)  # as `train --resume` does
            learner("MlpPolicy", env, buffer_size=transitions).set_state(state)
        else:
            agent.save(model)
            agent.save_replay_buffer(rest)
            for path in model.parent.iterdir() if fsync else ():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
            learner.load(model, env).load_replay_buffer(rest)

    with tempfile.TemporaryDirectory() as folder:
        return calls_per_second(functools.partial(round_trip, Path(folder, "model"), Path(folder, "rest")))


def _case(name: str, unit: str, function: Any = measure, **what: Any) -> Case:
    ours, theirs = (functools.partial(function, ours=side, **what) for side in (True, False))
    contenders = [Contender("sb3_lab", ours), Contender("SB3", theirs, peer=True)]
    if function is stopping_and_resuming:
        contenders.append(Contender("SB3 with fsync", functools.partial(theirs, fsync=True), peer=True))
    return Case(name, unit, contenders)


CASES = [
    _case("Save a 256x256 DQN", "saves/s", buffer=False, loading=False),
    _case("Load a 256x256 DQN", "loads/s", buffer=False, loading=True),
    _case("Save a buffer of stacked frames", "transitions/s", buffer=True, loading=False),
    _case("Load a buffer of stacked frames", "transitions/s", buffer=True, loading=True),
    _case("Stop and resume, 100,000 transitions", "round trips/s", stopping_and_resuming, transitions=100_000),
    _case("Stop and resume, 1,000,000 transitions", "round trips/s", stopping_and_resuming, transitions=1_000_000),
]
