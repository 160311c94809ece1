# What `tune --algo self-play` searches.

default:
  learning_rate: {low: 5e-4, high: 1e-2, log: true}
  tau: {low: 0.05, high: 1, log: true}
  exploration_temperature: {low: 0.01, high: 0.3, log: true}
  exploration_final_eps: {low: 0.005, high: 0.2, log: true}
  random_opening: [0, 2, 6, 12]

Labyrinth-v0: &labyrinth
  trial_budget: {n_timesteps: 60_000, eval_freq: 20_000}
  learning_rate: {low: 5e-4, high: 2e-2, log: true}
  gamma: {low: 0.4, high: 0.9}
  target_update_interval: {low: 500, high: 20_000, log: true, when: target_network}
  exploration_fraction: {low: 0.02, high: 0.5, log: true}
  exploration_final_eps: {low: 0.005, high: 0.1, log: true}
  freeze_interval: {low: 5_000, high: 100_000, log: true}
  double: [false, true]

Labyrinth5x5-v0: *labyrinth
