# The DQN of Mnih et al. 2013: squared error, RMSProp, uniform replay, no target network, one update a step.
# The paper's "frames" are counted here as steps of the agent. It gives no learning rate.

atari: &paper
  policy: Dqn2013Policy
  env_kwargs: {frameskip: 4, repeat_action_probability: 0, obs_type: grayscale}
  env_wrapper: sb3_lab.wrappers.Frames2013
  vec_env_wrapper: [{sb3_lab.wrappers.ClipReward: {sign: true}}]
  frame_stack: 4
  n_timesteps: 10_000_000
  learning_rate: 1e-4
  buffer_size: 1_000_000  # 7.2 GB
  learning_starts: 10_000
  batch_size: 32
  train_freq: 1
  exploration_fraction: 0.1
  exploration_final_eps: 0.1
  progress_states: 256
  eval_epsilon: 0.05
  final_episodes: 30

# At a skip of four the lasers blink out of sight.
SpaceInvadersNoFrameskip-v4: &invaders
  <<: *paper
  env_kwargs: {frameskip: 3, repeat_action_probability: 0, obs_type: grayscale}

ALE/SpaceInvaders-v5: *invaders

# The game gives its own stack of grey frames. Clipping to the sign would pay as much
# for a frame as for a pipe, so the rewards, which lie within 1 already, stay. Even odds of a flap never reach a gap.
# With no target network, values diverge when each step is one frame and gamma is 0.99.
FlappyBirdPixels-v0:
  <<: *paper
  env_kwargs: {}
  env_wrapper: [{sb3_lab.wrappers.FrameSkip: {skip: 2}}]
  gamma: 0.9
  vec_env_wrapper: []
  frame_stack: null
  exploration_weights: [9, 1]
  eval_epsilon: 0
