"""The data layer of reinforcement learning, in which the schema is the spec."""
