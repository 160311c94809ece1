# sb3_lab.RecurrentPPO. Settings that an entry leaves out keep sb3-contrib's defaults.

# As in ppo.yml, with rollouts of at least 128 steps and an lstm_timescale that follows from the episode limit.
default:
  normalize: true
  normalize_actions: true
  learning_rate: lin_1.5e-3
  n_epochs: 4
  ent_coef: 0.003
  policy_kwargs: {lstm_hidden_size: 64, net_arch: [64]}
