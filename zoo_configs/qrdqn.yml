# sb3-contrib's quantile-regression DQN. It reads no action masks, so on Labyrinth it needs `ignore_masks: true`.

default:
  n_timesteps: 200_000
  normalize: true
  n_envs: 8
  learning_starts: 2_000
  buffer_size: 100_000
  batch_size: 128
  train_freq: 2
  n_steps: 3
  learning_rate: lin_2e-3
  target_update_interval: 500
  exploration_fraction: 0.2
  policy_kwargs: {net_arch: [64, 64], n_quantiles: 16}
