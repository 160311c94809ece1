"""Every environment through every interface, with its peers. Resets are timed; choosing actions is not."""

import time
from functools import partial

import numpy as np

from benchmarks.case import SECONDS, Case, Contender, calls_per_second

NAMES = ("Labyrinth-v0", "Labyrinth5x5-v0", "FlappyBird-v0", "FlappyBirdPixels-v0", "Reacher-v0")
N_ENVS = (1, 20, 1024)
LARGEST = {"size": 13, "players": 4}


def _choose(observations, rng):
    if isinstance(observations, dict):
        masks = observations["action_mask"]
        return (masks * (1 + rng.random(masks.shape, np.float32))).argmax(axis=1)
    if observations.shape[1] == 33:
        return rng.standard_normal((len(observations), 4), np.float32).clip(-1, 1)
    return (observations[:, 1] < -0.5).astype(np.int64)  # Stays alive, so that there are pipes to draw.


def _script(name, n_envs, autoreset_mode, keywords):
    """Legal actions ``[steps, n_envs, ...]`` for games from seed 0."""
    import gymnasium as gym

    keywords = keywords | {"autoreset_mode": autoreset_mode}
    envs = gym.make_vec(f"sb3_lab_envs:sb3_lab/{name.replace('Pixels', '')}", n_envs, **keywords)
    observations, rng, script = envs.reset(seed=0)[0], np.random.default_rng(0), []
    for _ in range(min(2000, (20_000 if name.startswith("Labyrinth") else 300_000) // n_envs)):
        script.append(_choose(observations, rng))
        observations = envs.step(script[-1])[0]
    return script


def _single_rate(env, actions, render=False):
    def play():
        env.reset(seed=0)
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if render:
                env.render()
            if terminated or truncated:
                env.reset()

    return len(actions) * calls_per_second(play)


def _batched_rate(seeded_reset, step, script):
    """Seeding is left out, since a real run does it once."""
    spent = []
    while sum(spent[1:]) < SECONDS:
        seeded_reset()
        began = time.perf_counter()
        for actions in script:
            step(actions)
        spent.append(time.perf_counter() - began)
    return len(script) * len(script[0]) / np.mean(spent[1:])


def single(name, render=False, **keywords):
    import gymnasium as gym

    actions = [batch[0] for batch in _script(name, 1, "SameStep", keywords)]
    env = gym.make(f"sb3_lab_envs:sb3_lab/{name}", render_mode="rgb_array" if render else None, **keywords)
    return _single_rate(env, actions[: 200 if render else None], render)


def vector(name, n_envs, **keywords):
    import gymnasium as gym

    envs = gym.make_vec(f"sb3_lab_envs:sb3_lab/{name}", n_envs, **keywords)
    return _batched_rate(partial(envs.reset, seed=0), envs.step, _script(name, n_envs, "NextStep", keywords))


def sb3(name, n_envs, **keywords):
    from sb3_lab import make_vec_env

    venv = make_vec_env(name, n_envs, env_kwargs=keywords)
    return _batched_rate(lambda: (venv.seed(0), venv.reset()), venv.step, _script(name, n_envs, "SameStep", keywords))


def gymnasium_peer(env_id):
    import gymnasium as gym

    env = gym.make(env_id)
    env.action_space.seed(0)
    return _single_rate(env, [env.action_space.sample() for _ in range(2000)])


def flappy_peer(render=False):
    import flappy_bird_gymnasium  # noqa: F401
    import gymnasium as gym

    env = gym.make("FlappyBird-v0", use_lidar=False, audio_on=False, render_mode="rgb_array" if render else None)
    level_flight = [int(frame % 19 == 18) for frame in range(100 if render else 2000)]
    return _single_rate(env, level_flight, render)


CARTPOLE = Contender("Gymnasium CartPole-v1", partial(gymnasium_peer, "CartPole-v1"), peer=True)
FLAPPY_RENDERED = Contender("flappy-bird-gymnasium, rendered", partial(flappy_peer, True), peer=True, python="flappy")
PEERS = {
    "Labyrinth-v0": CARTPOLE,
    "Labyrinth5x5-v0": CARTPOLE,
    "FlappyBird-v0": Contender("flappy-bird-gymnasium", flappy_peer, peer=True, python="flappy"),
    "FlappyBirdPixels-v0": FLAPPY_RENDERED,
    "Reacher-v0": Contender("MuJoCo Reacher-v5", partial(gymnasium_peer, "Reacher-v5"), peer=True),
}


def _stepping(name, title=None, **keywords):
    ours = [Contender("gym.make", partial(single, name, **keywords))]
    for label, measure in (("gym.make_vec", vector), ("sb3_lab.make_vec_env", sb3)):
        ours += [
            Contender(f"{label}, {n_envs:,} env{'s' * (n_envs > 1)}", partial(measure, name, n_envs, **keywords))
            for n_envs in N_ENVS
        ]
    return Case(title or name, "steps/s", ours if keywords else [*ours, PEERS[name]])


def _opponents(title, **keywords):
    measure = partial(sb3, "Labyrinth-v0", 20, **keywords)
    contenders = [Contender(name, partial(measure, opponent=name)) for name in ("random", "search", "blocker")]
    return Case(f"{title}, 20 envs, by opponent", "steps/s", contenders)


def _rendering(name, title=None, **keywords):
    peers = [FLAPPY_RENDERED] if name.startswith("Flappy") else []
    ours = Contender("rgb_array", partial(single, name, True, **keywords))
    return Case(f"{title or name}, rendered", "frames/s", [ours, *peers])


CASES = [
    *map(_stepping, NAMES),
    _stepping("Labyrinth-v0", "13x13 Labyrinth with four players", **LARGEST),
    _opponents("Labyrinth-v0"),
    *(_rendering(name) for name in NAMES if "Pixels" not in name),
    _rendering("Labyrinth-v0", "13x13 Labyrinth", **LARGEST),
]
