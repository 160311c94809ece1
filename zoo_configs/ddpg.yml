# sb3_lab.DDPG. Settings that an entry leaves out keep SB3's defaults, with Gaussian action noise of 0.1.

# The steps, environments, updates, learning rate, buffer and gamma follow from the task: see docs/explanation/recipe.md.
default:
  normalize: {norm_reward: false}
  scale_rewards: true
  layer_norm: true
  batch_size: 128
  policy_kwargs:
    net_arch: [128, 128]
    optimizer_class: torch.optim.AdamW
    optimizer_kwargs: {weight_decay: 0.1, betas: [0.9, 0.99]}
  replay_recency: 1
  exploration_duration_power: 1.5
  warmup_duration: 100
  distributional: true
  n_atoms: 48
  n_steps: 2
  tau: 0.02
  exploration_duration_share: 0.25
  noise_std: 0.2

Reacher-v0:
  n_timesteps: 2_000_000
  n_envs: 20
  policy: ReacherPolicy
  normalize: {norm_obs: false, norm_reward: true}
  learning_rate: lin_2e-3
  buffer_size: 500_000
  learning_starts: 4_000
  batch_size: 128
  gamma: 0.95
  tau: 0.04
  prioritized: true
  train_freq: 1
  gradient_steps: 2
  noise_std: 0.15
  bfloat16: auto
  eval_freq: 400_000
  eval_episodes: 20

# The settings of the DDPG that solved Unity's task at episode 175. Layers and noise scale are not among them,
# so those are the ones of Lillicrap et al. 2016.
Reacher-v0@reference:
  n_timesteps: 4_000_000
  n_envs: 20
  learning_rate: 1e-4
  buffer_size: 100_000
  learning_starts: 128
  batch_size: 128
  gamma: 0.99
  tau: 0.001
  train_freq: 20
  gradient_steps: 200
  noise_type: ornstein-uhlenbeck
  noise_std: 0.2
  policy_kwargs: {net_arch: [400, 300]}

Pendulum-v1:
  n_timesteps: 20_000
  n_envs: 8
  learning_rate: lin_7.9e-3
  learning_starts: 1_200
  batch_size: 128
  gamma: 0.975
  tau: 0.04
  n_steps: 4
  gradient_steps: 3
  noise_std: 0.15
  policy_kwargs: {net_arch: [64, 64]}
