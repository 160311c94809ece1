# What `tune --algo rainbow` searches. The switches stay on; `--algo dqn` searches those too.

default:
  learning_rate: {low: 5e-5, high: 5e-3, log: true}
  gamma: [0.9, 0.95, 0.97, 0.98, 0.99, 0.995]
  n_steps: {low: 1, high: 8}
  train_freq: [1, 2, 4, 8]
  target_update_interval: {low: 50, high: 20_000, log: true, when: target_network}
  priority_alpha: {low: 0.3, high: 0.8, when: prioritized}
  priority_beta: {low: 0.2, high: 1, when: prioritized}
  noisy_sigma: {low: 0.1, high: 1, when: noisy}
