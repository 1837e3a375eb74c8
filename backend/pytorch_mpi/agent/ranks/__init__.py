"""What this host has for ranks, and what the agent takes from them while they run."""
