# What `tune --algo tabular` searches.

default:
  learning_rate: {low: 0.02, high: 1, log: true}
  gamma: [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]
  exploration_fraction: {low: 0.05, high: 1, log: true}
  exploration_final_eps: {low: 0.005, high: 0.3, log: true}
