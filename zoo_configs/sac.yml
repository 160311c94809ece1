# Stable-Baselines3's SAC. Settings that an entry leaves out keep SB3's defaults.

default:
  n_timesteps: 100_000
  learning_starts: 2_000

Pendulum-v1:
  n_timesteps: 10_000
  learning_starts: 500
  batch_size: 128
  gamma: 0.97
  tau: 0.02
  learning_rate: 2e-3
  policy_kwargs: {net_arch: [64, 64]}

Reacher-v0:
  n_timesteps: 600_000
  n_envs: 20
  learning_starts: 20_000
  gamma: 0.95
  tau: 0.01
  n_steps: 3
  learning_rate: 1e-3
  ent_coef: auto_0.01  # a step's reward is at most 0.04
  policy_kwargs: {net_arch: [128, 128]}
