"""The one replay buffer: ``buffer.ReplayBuffer`` joins a ring of transitions, a pool of frames and a sampler."""
