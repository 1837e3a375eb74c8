"""What a host has of the user's program."""
