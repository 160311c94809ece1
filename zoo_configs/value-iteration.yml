# With a transition table the plan is ready before the first step, so those runs are short.

default:
  n_timesteps: 200_000
  n_envs: 16

FrozenLake-v1:
  n_timesteps: 20_000
  n_envs: 16

FrozenLake8x8-v1:
  n_timesteps: 20_000
  n_envs: 16
  gamma: 0.999
