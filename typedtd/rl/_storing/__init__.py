"""How a replay buffer holds its rows: packed, and in pools of frames and ragged values."""
