# What `tune --algo qrdqn` searches.

default:
  learning_rate: {low: 5e-5, high: 5e-3, log: true}
  gamma: [0.9, 0.95, 0.97, 0.98, 0.99, 0.995]
  n_steps: {low: 1, high: 8, unless: replay_buffer_class}  # SB3 would ignore it
  batch_size: [32, 64, 128, 256]
  train_freq: [1, 2, 4, 8, 16]
  target_update_interval: {low: 50, high: 20_000, log: true}
  exploration_fraction: {low: 0.005, high: 0.5, log: true}
  exploration_final_eps: {low: 0.005, high: 0.2, log: true}
  policy_kwargs.n_quantiles: [8, 16, 32, 64]
