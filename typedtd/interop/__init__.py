"""Records and schemas, to and from tensordict and TorchRL."""
