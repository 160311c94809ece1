# sb3_lab.DQN with double, dueling, prioritized, noisy, distributional and 3-step returns on unless an entry says not.

# The steps, environments, updates, buffer and gamma follow from the task: see docs/explanation/recipe.md.
default:
  normalize: {norm_reward: false}
  scale_rewards: true
  layer_norm: true
  learning_rate: lin_2e-3
  batch_size: 128
  policy_kwargs:
    net_arch: [128, 128]
    optimizer_class: torch.optim.AdamW
    optimizer_kwargs: {weight_decay: 0.1, betas: [0.9, 0.99]}
  exploration_duration_power: 1.5
  warmup_duration: 100
  noisy_sigma: 0.1
  exploration_final_eps: 0.005

FrozenLake-v1: &small
  n_envs: 8
  learning_rate: lin_1e-3
  buffer_size: 100_000
  learning_starts: 2_000
  batch_size: 64
  train_freq: 1
  target_update_interval: 1_000
  exploration_fraction: 0.1
  exploration_final_eps: 0.01
  n_timesteps: 100_000
  n_steps: 1  # longer returns would blame an action for the slips and random moves after it
  n_atoms: 11
  v_min: 0
  v_max: 1

CartPole-v1:
  <<: *small
  n_timesteps: 50_000
  vec_env_wrapper:
    - sb3_lab.wrappers.TerminationPenalty: {penalty: 2}
    - sb3_lab.wrappers.ClipReward: {high: 0}
  normalize: {norm_reward: false}
  learning_rate: lin_3e-3
  learning_starts: 1_000
  n_steps: 5
  target_update_interval: 100
  n_atoms: 2
  v_min: -1
  v_max: 0

# As in dqn.yml, training sees only the crash's -1, and the two atoms hold the chance of crashing.
FlappyBirdPixels-v0:
  policy: FlappyCnnPolicy
  vec_env_wrapper: [{sb3_lab.wrappers.ClipReward: {high: 0}}]
  n_timesteps: 4_000_000
  n_envs: 64
  learning_rate: lin_1e-3
  buffer_size: 200_000
  learning_starts: 10_000
  batch_size: 128
  gamma: 0.99
  train_freq: 1
  n_steps: 4
  target_update_interval: 5_000
  n_atoms: 2
  v_min: -1
  v_max: 0
  noisy_sigma: 0.1
  priority_alpha: 0.5
  exploration_weights: [9, 1]
  exploration_fraction: 0.12
  exploration_final_eps: 0.005
  bfloat16: auto
  eval_freq: 500_000
  eval_episodes: 5

FlappyBird-v0:
  env_kwargs: {steep: true}
  eval_env_kwargs: {steep: false}
  vec_env_wrapper: [{sb3_lab.wrappers.ClipReward: {high: 0}}]
  n_timesteps: 12_000_000
  n_envs: 128
  learning_rate: lin_1.2e-3
  buffer_size: 2_000_000
  learning_starts: 20_000
  batch_size: 256
  gamma: 0.995
  train_freq: 1
  n_steps: 8
  priority_alpha: 0.35
  n_atoms: 2
  v_min: -1
  v_max: 0
  noisy_sigma: 0.01  # one wrong flap ends a game
  target_update_interval: 2_300
  exploration_weights: [9, 1]
  exploration_fraction: 0.02
  exploration_final_eps: 0.007
  layer_norm: true
  policy_kwargs:
    net_arch: [64, 64, 64]
    optimizer_class: torch.optim.AdamW
    optimizer_kwargs: {weight_decay: 0.03}
  eval_freq: 3_000_000

# Rewards are clipped to their sign in training only.
atari: &atari
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_timesteps: 10_000_000
  n_envs: 8
  learning_rate: 1.25e-4
  buffer_size: 500_000
  learning_starts: 20_000
  batch_size: 64
  train_freq: 1
  target_update_interval: 8_000
  priority_alpha: 0.5
  exploration_fraction: 0.02
  exploration_final_eps: 0.01
  bfloat16: auto
  policy_kwargs: {net_arch: [512], optimizer_kwargs: {eps: 1.5e-4}}
  final_episodes: 30

# Pong needs no more than the light network, and its discounted returns are small.
PongNoFrameskip-v4:
  <<: *atari
  policy: FlappyCnnPolicy
  env_wrapper: [{gymnasium.wrappers.AtariPreprocessing: {grayscale_newaxis: true}}]
  env_kwargs: {obs_type: grayscale}
  n_timesteps: 1_000_000
  n_envs: 16
  learning_rate: lin_7e-4
  buffer_size: 100_000
  learning_starts: 10_000
  batch_size: 128
  gamma: 0.98
  n_steps: 5
  target_update_interval: 2_000
  n_atoms: 21
  v_min: -2
  v_max: 2
  noisy_sigma: 0.1
  exploration_fraction: 0.05
  exploration_final_eps: 0.005
  policy_kwargs: {net_arch: [128], optimizer_kwargs: {eps: 1e-5}}
  eval_episodes: 3
