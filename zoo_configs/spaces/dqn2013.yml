# What `tune --algo dqn2013` searches: only what the paper's method leaves open.

default:
  learning_rate: {low: 2e-5, high: 2e-3, log: true}
  gamma: [0.9, 0.95, 0.98, 0.99]
  train_freq: [1, 2, 4, 8]
  exploration_fraction: {low: 0.02, high: 0.5, log: true}
  exploration_final_eps: {low: 0.01, high: 0.2, log: true}
