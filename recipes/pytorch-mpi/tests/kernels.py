"""PyTorch and cuBLAS have code for this GPU. An all-reduce only copies, and would not show that."""

import torch

twos = torch.ones(8, 8).cuda() * 2
assert twos.tolist() == [[2] * 8] * 8, "a kernel has not run"
assert (twos @ twos).tolist() == [[32] * 8] * 8, "a matrix product is wrong"
