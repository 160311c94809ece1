# What `tune --algo crossq` searches.

default:
  learning_rate: {low: 5e-5, high: 5e-3, log: true}
  gamma: [0.9, 0.95, 0.97, 0.98, 0.99, 0.995]
  batch_size: [64, 128, 256]
  policy_delay: [1, 2, 3]
