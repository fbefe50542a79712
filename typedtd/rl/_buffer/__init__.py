"""The replay buffer: its writes, its n-step samples and its checkpoints."""
