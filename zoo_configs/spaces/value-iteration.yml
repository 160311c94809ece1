# What `tune --algo value-iteration` searches. Exploration matters only where the model is learned from play.

default:
  gamma: [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]
  exploration_fraction: {low: 0.05, high: 1, log: true}
  exploration_final_eps: {low: 0.005, high: 0.3, log: true}
