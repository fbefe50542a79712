"""Records on a Redis server, or on another of its protocol."""
