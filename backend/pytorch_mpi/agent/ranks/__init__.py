"""What the agent takes from its host's ranks while they run."""
