"""Simple agents to measure deep ones against: random play, Q-learning on a table, and value iteration."""
