"""Records between processes: messages, collectives, parallel modules, checkpoints and pipes."""
