# What `tune --algo ppo` searches.

default:
  learning_rate: {low: 5e-5, high: 5e-3, log: true}
  gamma: [0.9, 0.95, 0.97, 0.98, 0.99, 0.995]
  gae_lambda: [0.8, 0.9, 0.95, 0.98, 1.0]
  n_steps: [32, 64, 128, 256, 512, 2048]
  batch_size: [64, 128, 256, 512]
  n_epochs: {low: 2, high: 16, log: true}
  clip_range: {low: 0.1, high: 0.4}
  ent_coef: [0.0, 0.001, 0.003, 0.01, 0.03]
