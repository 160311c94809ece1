# What `tune --algo dqn` searches. docs/how-to/tuning.md explains the format.

default:
  gamma: [0.9, 0.95, 0.98, 0.99, 0.993, 0.997, 0.999]
  learning_rate: {low: 3e-4, high: 6e-3, log: true}
  n_steps: {low: 1, high: 8}
  tau: {low: 0.003, high: 0.3, log: true}
  exploration_duration: [1, 4, 16, 64]
  replay_recency: {choices: [0, 1, 2], unless: prioritized}
  policy_kwargs.net_arch: [[64, 64], [128, 128], [256, 256]]
  prioritized: [false, true]
  priority_alpha: {low: 0.3, high: 0.8, when: prioritized}
  distributional: [false, true]
  noisy: [false, true]
  noisy_sigma: {low: 0.1, high: 1, when: noisy}
  exploration_fraction: {low: 0.02, high: 0.5, log: true}
  exploration_final_eps: {low: 0.002, high: 0.1, log: true}

Labyrinth-v0: &labyrinth
  trial_budget: {n_timesteps: 6_000, eval_freq: 2_000, eval_episodes: 200}
  learning_rate: {low: 5e-4, high: 2e-2, log: true}
  gamma: {low: 0.4, high: 0.9}
  n_steps: {low: 1, high: 3}
  target_update_interval: {low: 100, high: 3_000, log: true, when: target_network}
  exploration_fraction: {low: 0.02, high: 0.5, log: true}
  exploration_final_eps: {low: 0.005, high: 0.1, log: true}
  loss: [mse, huber]
  double: [false, true]
  prioritized: [false, true]
  priority_alpha: {low: 0.3, high: 0.8, when: prioritized}
  priority_beta: {low: 0.2, high: 1, when: prioritized}

Labyrinth5x5-v0: *labyrinth

# The spaces below hold the network and batch still, so that all trials share one or two compiled updates.

CartPole-v1: &control
  learning_rate: {low: lin_3e-4, high: lin_5e-3, log: true}  # a falling rate steadies the final policy
  gamma: [0.98, 0.99, 0.995]
  n_steps: {low: 2, high: 12}
  n_envs: [8]
  train_freq: [1]
  gradient_steps: [1, 2, 3]
  target_update_interval: {low: 50, high: 3_000, log: true, when: target_network}
  exploration_fraction: {low: 0.03, high: 0.5, log: true}
  exploration_final_eps: {low: 0.005, high: 0.2, log: true}
  double: [false, true]

Acrobot-v1: *control

MountainCar-v0:
  <<: *control
  exploration_duration: {low: 10, high: 80, log: true}
  exploration_final_eps: {low: 5e-4, high: 0.05, log: true}

LunarLander-v3:
  normalize.norm_reward: [false, true]
  learning_rate: {low: lin_1e-3, high: lin_8e-3, log: true}
  gamma: [0.99, 0.995, 0.998]
  n_steps: {low: 4, high: 24, log: true}
  gradient_steps: [1, 2]
  prioritized: [false, true]
  buffer_size: {low: 5_000, high: 40_000, log: true}
  target_update_interval: {low: 16, high: 200, log: true, when: target_network}
  exploration_fraction: {low: 0.005, high: 0.05, log: true}
  exploration_final_eps: {low: 0.001, high: 0.03, log: true}
  exploration_duration: {low: 1, high: 10, log: true}

FlappyBird-v0:
  trial_budget: {n_timesteps: 3_000_000, eval_freq: 1_000_000, eval_episodes: 30}
  learning_rate: {low: 1e-3, high: 1e-2, log: true}
  gamma: [0.98, 0.99, 0.995, 0.999]
  n_steps: {low: 1, high: 8}
  buffer_size: {low: 300_000, high: 3_000_000, log: true}
  target_update_interval: {low: 1_000, high: 20_000, log: true, when: target_network}
  exploration_fraction: {low: 0.02, high: 0.3, log: true}
  exploration_final_eps: {low: 0.002, high: 0.05, log: true}
  priority_alpha: {low: 0.3, high: 0.8, when: prioritized}
