# sb3_lab.TD3. Settings that an entry leaves out keep SB3's defaults, with Gaussian action noise of 0.1.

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
  pessimism: 0.5
  noise_std: 0.2
