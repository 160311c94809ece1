# sb3_lab.SelfPlayDQN. A timestep is one move.

# Any PettingZoo game. The steps, the environments and the first layer follow from its spaces: see docs/how-to/self-play.md.
default:
  learning_rate: lin_1.5e-3
  buffer_size: 200_000
  batch_size: 256
  gamma: 0.99
  loss: mse
  dueling: true
  bfloat16: auto
  policy_kwargs:
    net_arch: [192, 128]
    optimizer_class: torch.optim.AdamW
    optimizer_kwargs: {weight_decay: 0.01}
  target_update_interval: 2_048
  tau: 0.2
  exploration_fraction: 0.01
  exploration_final_eps: 0.03
  exploration_temperature: 0.05
  random_opening: 6
  frozen_copies: 2
  eval_episodes: 100
  final_episodes: 400

# For more seats, add `--env-kwargs players:4`.
Labyrinth-v0: &labyrinth
  policy: LabyrinthPassagePolicy
  n_timesteps: 1_200_000
  n_envs: 128
  num_threads: 1
  learning_rate: lin_2e-3
  buffer_size: 100_000
  learning_starts: 4_000
  batch_size: 128
  gamma: 0.75
  loss: mse
  train_freq: 1
  target_update_interval: 5_000
  exploration_fraction: 0.03
  exploration_final_eps: 0.02
  policy_kwargs: {net_arch: [128, 64]}
  pool: {current: 0.5, frozen: 0.2, blocker: 0.2, search: 0.05, greedy: 0.05}
  freeze_interval: 50_000
  eval_env_kwargs: {opponent: blocker}
  eval_episodes: 300
  final_episodes: 2_000

Labyrinth5x5-v0:
  <<: *labyrinth
  n_timesteps: 500_000
