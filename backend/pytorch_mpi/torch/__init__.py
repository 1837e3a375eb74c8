"""What runs inside a rank and touches PyTorch."""
