version: 1
FlappyBird-v0:
  algo: dqn
  n_timesteps: 25000000
  seed: 303
  num_threads: 1
  device: auto
  policy: null
  n_envs: 128
  vec_env: dummy
  gym_packages: []
  env_kwargs:
    steep: true
  env_wrapper: []
  vec_env_wrapper:
  - sb3_lab.wrappers.ClipReward:
      high: 0
  monitor_kwargs: null
  normalize: null
  frame_stack: null
  normalize_actions: false
  ignore_masks: false
  callback: []
  eval_freq: 5000000
  eval_episodes: 10
  final_episodes: 100
  n_eval_envs: null
  eval_env_kwargs:
    steep: false
  target_score: null
  gamma: 0.995
  policy_kwargs:
    net_arch: [64, 64, 64]
    optimizer_class: torch.optim.AdamW
    optimizer_kwargs:
      weight_decay: 0.03
  stats_window_size: 100
  learning_rate: lin_0.0012
  buffer_size: 2000000
  learning_starts: 20000
  batch_size: 256
  tau: 1.0
  train_freq: 1
  gradient_steps: 1
  n_steps: 8
  replay_buffer_class: null
  replay_buffer_kwargs: {}
  optimize_memory_usage: false
  prioritized: true
  priority_alpha: 0.35
  priority_beta: 0.4
  scale_rewards: false
  layer_norm: true
  distributional: true
  n_atoms: 2
  v_min: -1.0
  v_max: 0.0
  replay_recency: 0.0
  n_steps_starts: 0
  exploration_duration: 1
  exploration_duration_power: 0.0
  exploration_duration_share: 1.0
  warmup_duration: null
  compile: true
  bfloat16: false
  target_update_interval: 2300
  exploration_initial_eps: 1.0
  eval_epsilon: 0.0
  exploration_fraction: 0.02
  exploration_final_eps: 0.007
  exploration_weights: [9.0, 1.0]
  max_grad_norm: 10.0
  double: true
  dueling: false
  noisy: false
  noisy_sigma: 0.5
  loss: huber
  target_network: true
  progress_states: 0
