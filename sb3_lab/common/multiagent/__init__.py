"""PettingZoo's turn-based games and teams. Nothing here imports PettingZoo before a game of it is asked for."""
