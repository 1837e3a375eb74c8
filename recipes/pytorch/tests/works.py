"""The repacked PyTorch finds its libraries, computes, and can take a distributed backend."""

import importlib.metadata
import importlib.util

import torch

assert torch.distributed.is_available(), "this wheel was built without torch.distributed"
assert importlib.metadata.distribution("torch").read_text("RECORD") is None

matrix = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
square = [[7.0, 10.0], [15.0, 22.0]]
assert (matrix @ matrix).tolist() == square
if importlib.util.find_spec("numpy"):
    assert matrix.numpy().sum() == 10

if torch.cuda.is_available():
    assert (matrix.cuda() @ matrix.cuda()).tolist() == square
    print("mpiforge: tested on a GPU")
else:
    print("skipped CUDA: PyTorch sees no GPU")
