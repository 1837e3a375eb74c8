"""PyTorch's parallel training tools give the result of one process."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from cuda_jobs import LATE, WAITS, marks, on_ranks
from torch import nn

RANKS = 4
pytestmark = pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.ranks(RANKS)),
        *(
            pytest.param("cuda", marks=[*marks, on_ranks(RANKS, wait, **LATE)], id=wait)
            for wait in WAITS
        ),
    ],
)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)

# Absolute. Training must move the weights twenty times as far, or agreement would prove nothing.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 1.2e-2}


class Model(nn.Module):
    def __init__(self, device, dtype, spare=False):
        super().__init__()
        torch.manual_seed(0)
        self.up = nn.Linear(10, 16, dtype=dtype)
        self.down = nn.Linear(16, 7, dtype=dtype)
        self.spare = nn.Linear(3, 3, dtype=dtype) if spare else None
        self.to(device)

    def forward(self, inputs):
        return self.down(self.up(inputs).tanh())


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.5, momentum=0.5)


def train(model, dtype, *, share=slice(None), optimizer=None, accumulate=False):
    """Take a few steps on a share of each batch."""
    optimizer = optimizer or sgd(model.parameters())
    generator = torch.Generator().manual_seed(1)
    device = next(model.parameters()).device
    for step in range(6):
        inputs = torch.randn(16, 10, generator=generator).to(device, dtype)[share]
        hold_back = accumulate and step % 2 == 0
        with (
            getattr(model, "no_sync", contextlib.nullcontext)()
            if hold_back
            else torch.enable_grad()
        ):
            (model(inputs) - 2 * inputs[:, :7]).float().square().mean().div(2).backward()
        if not hold_back:
            optimizer.step()
            optimizer.zero_grad()
    return model


def own_share():
    return slice(dist.get_rank(), None, RANKS)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_trained_like_one_process(model, dtype, precision=None, **options):
    start = Model(model.up.weight.device, dtype, spare=model.spare is not None)
    expected = train(copy.deepcopy(start), dtype, **options)
    tolerance = TOLERANCE[precision or dtype]
    assert (expected.up.weight - start.up.weight).abs().max() > 20 * tolerance
    for actual, reference in zip(model.parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(whole(actual), reference, rtol=0, atol=tolerance)


def mesh(device, *shape, names=None):
    if device == "cuda":
        torch.cuda.init()  # Otherwise the mesh gives each local rank a GPU of its own.
    return dist.device_mesh.init_device_mesh(device, shape, mesh_dim_names=names)


def sharded(dtype, device_mesh):
    from torch.distributed.fsdp import fully_shard

    if torch.__version__ < "2.8":  # There FSDP2 needs events, which only a GPU's streams have.
        torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: torch.cpu.Event()

    model = Model(device_mesh.device_type, dtype)
    for module in (model.up, model.down, model):
        # On a CPU, PyTorch 2.6 mistakes its own second gathering for a change to the weights.
        fully_shard(module, mesh=device_mesh, reshard_after_forward=torch.__version__ >= "2.7")
    return model


@each_dtype
@pytest.mark.parametrize("feature", ["plain", "unused parameters", "no_sync"])
def test_distributed_data_parallel(device, dtype, feature):
    model = Model(device, dtype, spare=feature == "unused parameters")
    with torch.no_grad():
        model.up.weight += dist.get_rank()  # Rank 0's weights must reach the others.
    wrapped = nn.parallel.DistributedDataParallel(
        model, find_unused_parameters=model.spare is not None, bucket_cap_mb=1e-4
    )
    train(wrapped, dtype, share=own_share(), accumulate=feature == "no_sync")
    assert_trained_like_one_process(model, dtype, accumulate=feature == "no_sync")


@each_dtype
@pytest.mark.parametrize("compressed", [torch.float16, torch.bfloat16], ids=str)
def test_compression_hooks(device, dtype, compressed):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks as hooks

    model = Model(device, dtype)
    wrapped = nn.parallel.DistributedDataParallel(model)
    hook = hooks.fp16_compress_hook if compressed == torch.float16 else hooks.bf16_compress_hook
    wrapped.register_comm_hook(None, hook)
    train(wrapped, dtype, share=own_share())
    assert_trained_like_one_process(model, dtype, max(dtype, compressed, key=TOLERANCE.get))


@each_dtype
@pytest.mark.parametrize("layout", ["sharded", "hybrid"])
def test_fsdp2(device, dtype, layout):
    device_mesh = (
        mesh(device, RANKS)
        if layout == "sharded"
        else mesh(device, 2, 2, names=("replicas", "shards"))
    )
    model = train(sharded(dtype, device_mesh), dtype, share=own_share())
    assert_trained_like_one_process(model, dtype)


@each_dtype
def test_zero_redundancy_optimizer(device, dtype):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = Model(device, dtype)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.5, momentum=0.5)
    train(nn.parallel.DistributedDataParallel(model), dtype, share=own_share(), optimizer=optimizer)
    assert_trained_like_one_process(model, dtype)


@each_dtype
def test_tensor_parallelism(device, dtype):
    from torch.distributed.tensor import parallel

    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(Model(device, dtype), mesh(device, RANKS), plan)
    assert model.up.weight.to_local().shape == (4, 10)
    assert_trained_like_one_process(train(model, dtype), dtype)


@each_dtype
def test_checkpoint_saved_in_shards_loads_in_another_layout(device, dtype, tmp_path):
    import torch.distributed.checkpoint as checkpoint

    model = train(sharded(dtype, mesh(device, RANKS)), dtype, share=own_share())
    checkpoint.save(model.state_dict(), checkpoint_id=tmp_path)
    for loaded in (
        Model(device, dtype),
        sharded(dtype, mesh(device, 2, 2, names=("replicas", "shards"))),
    ):
        checkpoint.load(loaded.state_dict(), checkpoint_id=tmp_path)
        for actual, saved in zip(loaded.parameters(), model.parameters(), strict=True):
            assert torch.equal(whole(actual), whole(saved))
        assert_trained_like_one_process(loaded, dtype)


def test_sparse_gradients(device):
    embedding = nn.Embedding(6, 2, sparse=True, device=device)
    wrapped = nn.parallel.DistributedDataParallel(embedding)
    wrapped(torch.tensor([dist.get_rank(), 5], device=device)).sum().backward()
    assert embedding.weight.grad.to_dense()[:, 0].tolist() == [0.25, 0.25, 0.25, 0.25, 0, 1]
