# The plain online Q-network. A buffer of one step replays nothing: each update sees each environment's latest step once.

default: &online
  n_timesteps: 500_000
  n_envs: 32
  batch_size: 32
  buffer_size: 1
  learning_starts: 0
  train_freq: 1
  learning_rate: lin_1e-3
  exploration_fraction: 0.3
  exploration_final_eps: 0.05
  normalize: {norm_reward: false}
  scale_rewards: true

FrozenLake-v1:
  <<: *online
  scale_rewards: false
  n_timesteps: 200_000
  normalize: false
  learning_rate: lin_1e-2
  exploration_final_eps: 0.2
  policy_kwargs: {net_arch: []}

CartPole-v1:
  <<: *online
  scale_rewards: false
  learning_rate: lin_3e-3
  gamma: 0.97
  exploration_final_eps: 0.2
  normalize: {norm_reward: false}
  policy_kwargs: {net_arch: [512]}
