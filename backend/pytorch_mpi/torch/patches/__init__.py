"""The changes to torch.distributed, which every `import torch` makes."""
