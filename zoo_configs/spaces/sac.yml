# What `tune --algo sac` searches.

default:
  gamma: [0.9, 0.95, 0.98, 0.99, 0.993, 0.997, 0.999]
  initial_gamma: [null, 0.9, 0.967]
  learning_rate: {low: 1e-4, high: 6e-3, log: true}
  n_steps: {low: 1, high: 8}
  tau: {low: 0.003, high: 0.3, log: true}
  exploration_duration: [1, 4, 16, 64]
  replay_recency: {choices: [0, 1, 2], unless: prioritized}
  ent_coef: [auto_0.01, auto_0.1, auto_0.3]
  pessimism: {low: 0, high: 1}
  policy_delay: [1, 2]
