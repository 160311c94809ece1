command: python -m sb3_lab.train --env FlappyBird-v0 --seed 303
later_commands: []
seed: 303
versions:
  sb3-lab: 0.1.0
  stable-baselines3: 2.9.2
  sb3-contrib: 2.9.2
  gymnasium: 1.4.0
  torch: 2.13.0+cpu
  numpy: 2.4.6
  numba: 0.68.1
  python: 3.11.7
  platform: Linux x86_64
model: final
timesteps: 25000064
