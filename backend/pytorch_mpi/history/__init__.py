"""What the launcher keeps of each job, for `jobs`, `logs` and `stop`."""
