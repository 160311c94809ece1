# What `tune --algo trpo` searches.

default:
  learning_rate: {low: 5e-5, high: 5e-3, log: true}
  gamma: [0.9, 0.95, 0.97, 0.98, 0.99, 0.995]
  gae_lambda: [0.8, 0.9, 0.95, 0.98, 1.0]
  n_steps: [256, 512, 1024, 2048]
  target_kl: {low: 0.002, high: 0.05, log: true}
