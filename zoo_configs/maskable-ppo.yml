# sb3_lab.MaskablePPO. Settings that an entry leaves out keep sb3-contrib's defaults.

# As in ppo.yml.
default:
  normalize: true
  normalize_actions: true
  learning_rate: lin_1.5e-3
  n_epochs: 6
  gae_lambda: 0.9
  ent_coef: 0.003

Labyrinth-v0: &labyrinth
  policy: LabyrinthActorCriticPolicy
  n_timesteps: 10_240
  n_envs: 32
  num_threads: 1
  n_steps: 8
  batch_size: 32
  n_epochs: 1
  learning_rate: lin_5e-3
  gamma: 0.7
  gae_lambda: 0.5
  eval_episodes: 20
  final_episodes: 1_000

Labyrinth5x5-v0: *labyrinth

# The raw board with phased actions: MaskablePPO cannot take the joint mask of factored ones.
Labyrinth5x5-v0@raw: &raw
  policy: MultiInputPolicy
  env_kwargs: {action_mode: phased}
  n_timesteps: 500_000
  n_envs: 64
  n_steps: 32
  batch_size: 256
  n_epochs: 3
  learning_rate: lin_3e-3
  gamma: 0.8
  gae_lambda: 0.8
  ent_coef: 0.01
  policy_kwargs:
    features_extractor_class: sb3_lab.policies.labyrinth_cnn.LabyrinthExtractor
    net_arch: []
  eval_episodes: 100
  final_episodes: 1_000

Labyrinth-v0@raw:
  <<: *raw
  n_timesteps: 1_000_000
