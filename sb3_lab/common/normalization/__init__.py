"""Running statistics: those of observations live in the policy, those of rewards around the environment."""
