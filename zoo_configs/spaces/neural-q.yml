# What `tune --algo neural-q` searches.

default:
  learning_rate: {low: 1e-4, high: 0.2, log: true}
  gamma: [0.9, 0.95, 0.98, 0.99]
  exploration_fraction: {low: 0.02, high: 0.9, log: true}
  exploration_final_eps: {low: 0.005, high: 0.2, log: true}
