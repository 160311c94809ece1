# What `tune --algo ddpg` searches. The network and batch stay still, so that trials share compiled updates.

default:
  gamma: [0.9, 0.95, 0.98, 0.99, 0.993, 0.997, 0.999]
  initial_gamma: [null, 0.9, 0.967]
  learning_rate: {low: 1e-4, high: 6e-3, log: true}
  n_steps: {low: 1, high: 8}
  tau: {low: 0.003, high: 0.3, log: true}
  exploration_duration: [1, 4, 16, 64]
  replay_recency: {choices: [0, 1, 2], unless: prioritized}
  noise_std: {low: 0.03, high: 0.8, log: true, when: noise_type}
  noise_type: [normal, ornstein-uhlenbeck]
  prioritized: [false, true]
  priority_alpha: {low: 0.3, high: 0.8, when: prioritized}

Pendulum-v1:
  learning_rate: {low: 1e-3, high: 1.5e-2, log: true}
  gamma: {low: 0.92, high: 0.99}
  tau: {low: 0.02, high: 0.4, log: true}
  n_steps: {low: 2, high: 10}
  gradient_steps: {low: 1, high: 4}
  learning_starts: {low: 200, high: 3_000, log: true}
  noise_std: {low: 0.1, high: 0.8, log: true, when: noise_type}

Reacher-v0:
  trial_budget: {n_timesteps: 200_000, eval_freq: 10_000}
  learning_rate: {low: 7e-4, high: 6e-3, log: true}
  gamma: {low: 0.88, high: 0.97}
  tau: {low: 0.02, high: 0.3, log: true}
  n_steps: {low: 1, high: 8}
  gradient_steps: {low: 1, high: 3}
  noise_std: {low: 0.08, high: 0.4, log: true, when: noise_type}
