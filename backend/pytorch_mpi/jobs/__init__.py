"""What `pytorch-mpi run` does on the launcher: survey, trials, supervision and restarts."""
