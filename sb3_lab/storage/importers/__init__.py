"""Files of stock Stable-Baselines3 and of RL Zoo, read without running their pickles."""
