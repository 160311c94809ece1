# What `tune --algo tqc` searches.

default:
  learning_rate: {low: 5e-5, high: 5e-3, log: true}
  gamma: [0.9, 0.95, 0.97, 0.98, 0.99, 0.995]
  tau: {low: 0.001, high: 0.1, log: true}
  n_steps: {low: 1, high: 8}
  batch_size: [64, 128, 256]
  ent_coef: [auto, auto_0.1, auto_0.01]
