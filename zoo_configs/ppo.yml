# sb3_lab.PPO. Settings that an entry leaves out keep SB3's defaults.

# The steps, environments, rollout and batch sizes and gamma follow from the task, and a long run gets a lower
# learning_rate and a higher gae_lambda: see docs/how-to/ppo.md.
default:
  normalize: true
  normalize_actions: true
  learning_rate: lin_1.5e-3
  n_epochs: 6
  gae_lambda: 0.9
  ent_coef: 0.003

CartPole-v1:
  n_timesteps: 80_000
  n_envs: 16
  n_steps: 64
  batch_size: 256
  learning_rate: lin_2e-3

Acrobot-v1:
  n_timesteps: 100_000
  normalize: true
  n_envs: 16
  n_steps: 128
  batch_size: 256
  learning_rate: 1e-3

Pendulum-v1:
  n_timesteps: 150_000
  normalize: true
  n_envs: 16
  n_steps: 128
  batch_size: 256
  gamma: 0.92
  learning_rate: lin_2e-3
