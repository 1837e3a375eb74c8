"""PyTorch's own pipeline schedules, between two hosts."""

import pytest
import torch
from networks import run_on_hosts

# Up to 2.7 they wait only for the last handle of each batch, so those versions always run this.
pytestmark = [pytest.mark.extended] if torch.__version__ >= "2.8" else []

SOURCE = """
    import inspect, socket
    from torch import nn
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    class First(nn.Module):
        def __init__(self):
            super().__init__()
            self.large, self.small = nn.Linear(4, 1 << 15), nn.Linear(4, 2)
        def forward(self, batch):
            return self.large(batch).tanh(), self.small(batch)

    class Second(nn.Module):
        def __init__(self):
            super().__init__()
            self.large, self.small = nn.Linear(1 << 15, 3), nn.Linear(2, 3)
        def forward(self, large, small):
            return self.large(large) + self.small(small)

    def gradients(module):
        found = torch.cat([parameter.grad.flatten() for parameter in module.parameters()])
        module.zero_grad()
        return found

    dist.init_process_group("nccl")
    rank, loss = dist.get_rank(), nn.MSELoss(reduction="sum")
    torch.manual_seed(0)
    stages = First().double(), Second().double()
    batch, target = torch.randn(16, 4).double(), torch.randn(16, 3).double()
    loss(stages[1](*stages[0](batch)), target).backward()
    expected = gradients(stages[rank])

    scales = "scale_grads" in inspect.signature(Schedule1F1B).parameters
    for group in (dist.group.WORLD, dist.new_group(backend="mpi")):
        stage = PipelineStage(stages[rank], rank, 2, torch.device("cpu"), group=group)
        schedule = Schedule1F1B(stage, 4, loss, **({"scale_grads": False} if scales else {}))
        schedule.step(batch) if rank == 0 else schedule.step(target=target)
        error = (gradients(stages[rank]) - expected).norm() / expected.norm()
        say(socket.gethostname(), dist.get_backend(group), error.item())
"""


def test_1f1b_with_a_large_and_a_small_tensor_gives_the_gradients_of_one_process(tmp_path):
    outcome = run_on_hosts(tmp_path, SOURCE, "12", RATE="400mbit", PYTORCH_MPI_REPLACES="nccl")
    errors = dict(line.rsplit(" ", 1) for line in outcome.lines)
    assert list(errors) == ["host1 mpi", "host1 nccl", "host2 mpi", "host2 nccl"]
    assert all(float(error) < 1e-12 for error in errors.values()), errors
