"""Lists of hosts, the connections to their agents, and what travels over those."""
