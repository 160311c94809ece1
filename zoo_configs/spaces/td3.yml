# What `tune --algo td3` searches.

default:
  gamma: [0.9, 0.95, 0.98, 0.99, 0.993, 0.997, 0.999]
  initial_gamma: [null, 0.9, 0.967]
  learning_rate: {low: 1e-4, high: 6e-3, log: true}
  n_steps: {low: 1, high: 8}
  tau: {low: 0.003, high: 0.3, log: true}
  exploration_duration: [1, 4, 16, 64]
  replay_recency: {choices: [0, 1, 2], unless: prioritized}
  noise_std: {low: 0.03, high: 0.8, log: true, when: noise_type}
  pessimism: {low: 0, high: 1}
  target_policy_noise: {low: 0.05, high: 0.4}
