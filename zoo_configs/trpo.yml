# sb3-contrib's TRPO. Settings that an entry leaves out keep its defaults.

default:
  normalize_actions: true
  n_timesteps: 200_000
  n_envs: 8
  n_steps: 256
  normalize: true
