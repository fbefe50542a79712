"""Running a policy in environments. `envs` has a file for each kind of those."""
