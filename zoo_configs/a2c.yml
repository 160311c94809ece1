# Stable-Baselines3's A2C. Settings that an entry leaves out keep its defaults.

default:
  normalize_actions: true
  n_timesteps: 200_000
  n_envs: 8
  normalize: true
