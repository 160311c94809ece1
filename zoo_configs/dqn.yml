# sb3_lab.DQN. Settings that an entry leaves out keep SB3's defaults.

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
  replay_recency: 1
  exploration_duration_power: 1.5
  warmup_duration: 100
  n_steps: 3
  double: true
  dueling: true
  distributional: true
  n_atoms: 32
  loss: mse
  exploration_duration: 8
  exploration_final_eps: 0.005

# Training sees only the crash's -1, so a distribution over the two returns -1 and 0 is the chance of crashing. Fitted
# by cross-entropy, it tells one in a hundred from one in a million, which a squared error cannot.
# The last crashes to go are at the largest drops and climbs, so training deals more of those than evaluation does.
FlappyBird-v0:
  env_kwargs: {steep: true}
  eval_env_kwargs: {steep: false}
  vec_env_wrapper: [{sb3_lab.wrappers.ClipReward: {high: 0}}]
  n_timesteps: 25_000_000
  n_envs: 128
  learning_rate: lin_1.2e-3
  buffer_size: 2_000_000
  learning_starts: 20_000
  batch_size: 256
  gamma: 0.995
  train_freq: 1
  n_steps: 8
  double: true
  prioritized: true
  priority_alpha: 0.35
  distributional: true
  n_atoms: 2
  v_min: -1
  v_max: 0
  target_update_interval: 2_300
  exploration_weights: [9, 1]
  exploration_fraction: 0.02
  exploration_final_eps: 0.007
  layer_norm: true
  policy_kwargs:
    net_arch: [64, 64, 64]
    optimizer_class: torch.optim.AdamW
    optimizer_kwargs: {weight_decay: 0.03}
  eval_freq: 5_000_000

# Also for `--env-kwargs players:1` and `action_mode:factored`.
Labyrinth-v0: &labyrinth
  policy: LabyrinthPassagePolicy
  n_timesteps: 10_000
  n_envs: 32
  num_threads: 1
  learning_rate: lin_5e-3
  buffer_size: 50_000
  learning_starts: 1_000
  batch_size: 64
  gamma: 0.7
  loss: mse
  train_freq: 1
  target_update_interval: 500
  exploration_fraction: 0.1
  exploration_final_eps: 0.02
  policy_kwargs: {net_arch: [64, 64]}
  eval_episodes: 20
  final_episodes: 1_000

Labyrinth5x5-v0:
  <<: *labyrinth
  n_timesteps: 20_000

Labyrinth-v0@raw:
  policy: LabyrinthRawPolicy
  n_timesteps: 1_500_000
  n_envs: 256
  num_threads: 1
  learning_rate: lin_3e-3
  buffer_size: 100_000
  learning_starts: 10_000
  batch_size: 256
  gamma: 0.6
  loss: mse
  train_freq: 1
  target_update_interval: 10_000
  exploration_fraction: 0.03
  exploration_final_eps: 0.02
  policy_kwargs: {net_arch: [64, 64]}
  eval_episodes: 100
  final_episodes: 2_000

Labyrinth5x5-v0@raw:
  policy: LabyrinthCnnPolicy
  env_kwargs: {action_mode: phased, opponent: random}
  n_timesteps: 300_000
  n_envs: 64
  num_threads: 1
  learning_rate: lin_3e-3
  buffer_size: 100_000
  learning_starts: 5_000
  batch_size: 128
  gamma: 0.8
  train_freq: 1
  double: true
  target_update_interval: 2_000
  exploration_fraction: 0.2
  exploration_final_eps: 0.05
  eval_episodes: 100
  final_episodes: 1_000

FlappyBirdPixels-v0:
  policy: FlappyCnnPolicy
  vec_env_wrapper: [{sb3_lab.wrappers.ClipReward: {high: 0.1}}]
  n_timesteps: 4_000_000
  n_envs: 64
  learning_rate: lin_1e-3
  buffer_size: 200_000
  learning_starts: 10_000
  batch_size: 128
  gamma: 0.99
  train_freq: 1
  n_steps: 4
  double: true
  dueling: true
  prioritized: true
  priority_alpha: 0.5
  target_update_interval: 5_000
  exploration_weights: [9, 1]
  exploration_fraction: 0.12
  exploration_final_eps: 0.005
  bfloat16: auto

atari:
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_timesteps: 10_000_000
  n_envs: 8
  buffer_size: 500_000
  learning_starts: 20_000
  batch_size: 64
  train_freq: 1
  n_steps: 3
  double: true
  target_update_interval: 4_000
  exploration_final_eps: 0.01
  bfloat16: auto
  final_episodes: 30

# With normalised observations it takes far longer to swing high enough.
Acrobot-v1: &control
  n_timesteps: 100_000
  n_envs: 16
  learning_rate: lin_3e-3
  buffer_size: 100_000
  learning_starts: 1_000
  batch_size: 128
  train_freq: 1
  gradient_steps: 2
  n_steps: 6
  double: true
  target_update_interval: 200
  exploration_final_eps: 0.05

# As for Flappy Bird, training sees only a -1 for falling, and two atoms hold its chance.
CartPole-v1:
  <<: *control
  n_timesteps: 60_000
  vec_env_wrapper:
    - sb3_lab.wrappers.TerminationPenalty: {penalty: 2}
    - sb3_lab.wrappers.ClipReward: {high: 0}
  normalize: {norm_reward: false}
  # Without these three, one seed in ten drifts off the track for tens of thousands of steps.
  gamma: 0.995
  n_steps: 10
  dueling: true
  distributional: true
  n_atoms: 2
  v_min: -1
  v_max: 0
  target_update_interval: 100
  exploration_fraction: 0.08
  exploration_final_eps: 0.1

# Only a push that lasts ever swings the car up to the flag.
MountainCar-v0:
  <<: *control
  n_envs: 8
  normalize: {norm_reward: false}
  exploration_duration: 40
  exploration_final_eps: 0.005

LunarLander-v3:
  n_timesteps: 200_000
  n_envs: 8
  normalize: {norm_reward: false}
  learning_rate: lin_3.5e-3
  buffer_size: 20_000
  learning_starts: 2_000
  batch_size: 128
  gamma: 0.992
  train_freq: 1
  n_steps: 4
  layer_norm: true
  scale_rewards: true
  double: true
  dueling: true
  loss: mse
  target_update_interval: 70
  exploration_fraction: 0.04
  exploration_final_eps: 0.01
