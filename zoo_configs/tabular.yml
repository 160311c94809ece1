# Q-learning on a table. An initial_value at the best possible return makes untried actions attractive.

default:
  n_timesteps: 500_000
  n_envs: 16

FrozenLake-v1:
  n_timesteps: 150_000
  n_envs: 32
  learning_rate: lin_0.1
  initial_value: 1
  exploration_initial_eps: 0.3
  exploration_final_eps: 0.1

FrozenLake8x8-v1:
  n_timesteps: 1_000_000
  n_envs: 64
  learning_rate: lin_0.15
  gamma: 0.998
  initial_value: 1
  exploration_initial_eps: 0.3
  exploration_final_eps: 0.1

CartPole-v1:
  n_timesteps: 1_000_000
  n_envs: 16
  learning_rate: lin_0.4
  initial_value: 100
  exploration_initial_eps: 0.5
  exploration_final_eps: 0
  exploration_fraction: 0.9
  bins: [3, 3, 6, 6]
  bounds: [[-1.8, 1.8], [-1, 1], [-0.15, 0.15], [-1, 1]]

FlappyBird-v0:
  n_timesteps: 200_000_000
  n_envs: 1024
  learning_rate: lin_0.7
  gamma: 0.9985
  # The value of never crashing: only crashes lower it, so no random flaps are needed.
  initial_value: 82.7
  exploration_initial_eps: 0
  exploration_final_eps: 0
  # Distance to the pipe (one bin a frame), height below the gap (4 pixels), velocity (exact), and the next gap's offset.
  columns: [0, 1, 2, 3]
  bins: [40, 60, 20, 3]
  bounds: [[-0.545, 1.055], [-2.41, 2.39], [-0.95, 1.05], [-1.42, 1.42]]
  eval_freq: 40_000_000
