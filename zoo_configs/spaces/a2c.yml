# What `tune --algo a2c` searches.

default:
  learning_rate: {low: 5e-5, high: 5e-3, log: true}
  gamma: [0.9, 0.95, 0.97, 0.98, 0.99, 0.995]
  gae_lambda: [0.8, 0.9, 0.95, 0.98, 1.0]
  n_steps: [5, 8, 16, 32, 64]
  ent_coef: [0.0, 0.001, 0.003, 0.01, 0.03]
