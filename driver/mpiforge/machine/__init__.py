"""What this machine is and has, and which targets suit it."""
