# Random play learns nothing: the steps only fill the monitor file, and the final episodes give the score.

default:
  n_timesteps: 10_000
  n_envs: 8
  eval_freq: 5_000

Reacher-v0:
  n_timesteps: 20_000
  n_envs: 20
  eval_freq: 20_000
  distribution: normal  # as in the logs published for the original task
