"""DQN that learns a turn-based game by playing every seat."""
