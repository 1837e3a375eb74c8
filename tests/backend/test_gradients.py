"""PYTORCH_MPI_GRADIENTS=compressed, in DistributedDataParallel models on real ranks."""

import contextlib
import copy
import functools
import io
import os
import time
from unittest import mock

import jobs
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

COMPRESSED = {"PYTORCH_MPI_GRADIENTS": "compressed"}
three = pytest.mark.ranks(3, **COMPRESSED)
SHAPES = [(96, 200), (300, 64), (7,), (32, 16, 3, 3), (1, 50, 64), (3, 500), ()]


class Given(nn.Module):
    """Its gradients are its inputs. It leaves a parameter unused whose input is None."""

    def __init__(self, shapes=SHAPES, dtype=torch.float32):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(each, dtype=dtype) for each in shapes)

    def forward(self, *gradients):
        pairs = zip(self.weights, gradients, strict=True)
        return sum((weight * each).sum().real for weight, each in pairs if each is not None)


def parallel(model=None, **options):
    return DistributedDataParallel(model or Given(), bucket_cap_mb=0.02, **options)


def noise(step, rank=None, shapes=SHAPES, dtype=torch.float32):
    seed = 100 * step + (dist.get_rank() if rank is None else rank)
    source = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=source, dtype=dtype) for shape in shapes]


def mean_noise(step, ranks=range(3), **options):
    by_rank = [noise(step, rank, **options) for rank in ranks]
    return [torch.stack(each).mean(0) for each in zip(*by_rank, strict=True)]


def reduced(model, gradients, scale=lambda loss: loss, *, set_to_none=True):
    model.zero_grad(set_to_none)
    scale(model(*gradients)).backward()
    return [each.grad if each.grad is None else each.grad.clone() for each in model.parameters()]


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def assert_same_on_all_ranks(tensors):
    own = torch.cat([each.detach().flatten().view(torch.uint8) for each in tensors])
    first = own.clone()
    dist.broadcast(first, 0)
    assert torch.equal(own, first)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def is_low_rank(gradient):
    return int(torch.linalg.matrix_rank(gradient.flatten(1).double(), rtol=1e-5)) <= 8


@three
@pytest.mark.parametrize("as_view", [False, True])
def test_matrices_shrink_the_rest_is_exact_and_all_ranks_get_the_same_bits(as_view):
    model = parallel(gradient_as_bucket_view=as_view)
    for step in range(4):
        actual, expected = reduced(model, noise(step)), mean_noise(step)
        assert_same_on_all_ranks(actual)
        assert all(is_low_rank(actual[index]) for index in (0, 1, 3))
        for index in (2, 5, 6):
            torch.testing.assert_close(actual[index], expected[index])


@three
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_what_a_step_leaves_out_arrives_in_later_ones(dtype):
    """A gradient of rank 16 needs several steps at rank 8."""
    source = torch.Generator().manual_seed(0)
    left, right = (torch.randn(size, 16, generator=source) for size in (96, 200))
    steady = left @ right.T
    model, own = parallel(Given([steady.shape], dtype)), (steady * dist.get_rank()).to(dtype)
    with mock.patch.dict(os.environ, PYTORCH_MPI_GRADIENT_RANK="8"):
        results = [reduced(model, [own])[0] for _ in range(60)]
    assert_same_on_all_ranks(results)
    assert error(results[0].float(), steady) > 0.5
    assert error(torch.stack(results).float().mean(0), steady) < 0.04


@three
def test_weights_in_another_order_of_memory_and_complex_ones_get_their_own_gradients():
    shapes = [(32, 16, 3, 3), (40, 90), (20, 30)]
    model = Given(shapes)
    model.weights[0].data = model.weights[0].data.contiguous(memory_format=torch.channels_last)
    model.weights[1].data = torch.zeros(90, 40).T
    model.weights[2] = nn.Parameter(torch.zeros(20, 30, dtype=torch.complex64))
    steady = [
        torch.linspace(1, 2, shape[0]).outer(values[0].flatten()).view(shape)
        for shape, values in zip(shapes, noise(0, 0, shapes), strict=True)
    ]
    model = parallel(model)
    results = [reduced(model, steady) for _ in range(10)]
    for actual, expected in zip(zip(*results, strict=True), steady, strict=True):
        assert error(torch.stack(actual).mean(0), expected) < 0.03


@three
def test_the_result_does_not_depend_on_who_is_late_or_on_the_programs_generator():
    def run(late):
        model, results = parallel(), []
        for weight in model.parameters():
            weight.register_hook(lambda _: time.sleep(0.003 * (dist.get_rank() == late)))
        state = torch.manual_seed(late + dist.get_rank()).get_state()
        for step in range(3):
            results += reduced(model, noise(step))
        assert torch.equal(state, torch.get_rng_state())
        return results

    assert_equal(run(0), run(2))


@three
def test_accumulated_batches_travel_once_as_their_sum():
    accumulating, summed = parallel(), parallel()
    for step in range(0, 6, 2):
        accumulating.zero_grad()
        with accumulating.no_sync():
            accumulating(*noise(step)).backward()
        accumulating(*noise(step + 1)).backward()
        expected = reduced(summed, map(torch.add, noise(step), noise(step + 1)))
        assert_equal([each.grad for each in accumulating.parameters()], expected)


@three
def test_a_parameter_that_no_rank_uses_gets_nothing_and_keeps_its_error():
    pausing, steady = (parallel(find_unused_parameters=True) for _ in range(2))
    for model in (pausing, steady):
        reduced(model, noise(0))
    assert reduced(pausing, [None, *noise(1)[1:]])[0] is None
    assert not reduced(pausing, [torch.zeros(SHAPES[0]), *noise(1)[1:]])[0].any()
    assert_equal(reduced(pausing, noise(2))[0], reduced(steady, noise(2))[0])


@three
def test_a_parameter_that_one_rank_uses_is_averaged_over_all():
    model, ones = parallel(find_unused_parameters=True), torch.ones(SHAPES[0])
    results = [reduced(model, [None if dist.get_rank() else ones, *noise(0)[1:]]) for _ in range(9)]
    assert_same_on_all_ranks(results[-1])
    assert error(torch.stack([each[0] for each in results]).mean(0), ones / 3) < 0.03


@three
def test_a_bad_batch_does_not_steer_the_steps_after_it():
    """Clipping bounds a step's norm, so only the direction shows the harm."""
    model, ones = parallel(Given(SHAPES[:1])), torch.ones(SHAPES[0])
    reduced(model, [1e6 * noise(0)[0]])
    total = 0
    for _ in range(30):
        reduced(model, [ones])
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        total += model.module.weights[0].grad
    assert torch.cosine_similarity(total.flatten(), ones.flatten(), 0) > 0.95


def scaled_run(steps, *, spoil=None, static_graph=False, **scaling):
    """Return the weights and the last scale. `spoil` names a value of rank 1's in step 1."""
    model = parallel(static_graph=static_graph)
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 1),
        torch.amp.GradScaler("cpu", **scaling),
    )
    for step in steps:
        gradients = noise(step)
        if spoil and step == dist.get_rank() == 1:
            gradients[spoil[0]].view(-1)[-1] = spoil[1]
        reduced(model, gradients, scaler.scale)
        scaler.step(optimizer)
        scaler.update()
    return list(model.parameters()), scaler.get_scale()


@three
@pytest.mark.parametrize("index", [0, 2, 4])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_one_ranks_overflow_is_skipped_by_all_and_leaves_no_trace(index, value):
    weights, scale = scaled_run(range(4), spoil=(index, value), init_scale=1024)
    assert scale == 512
    assert_equal(weights, scaled_run([0, 2, 3], init_scale=1024)[0])


@three
@pytest.mark.parametrize("static_graph", [False, True])
def test_a_changing_scale_changes_no_weight(static_graph):
    weights, scale = scaled_run(range(4), static_graph=static_graph, growth_interval=1)
    assert scale == 16 * 65536
    assert_equal(weights, scaled_run(range(4), static_graph=static_graph, enabled=False)[0])


@three
def test_float16_gradients_near_their_limit_leave_all_steps_finite():
    model, ones = parallel(Given([(256, 256)], torch.float16)), torch.ones(256, 256).half()
    assert all(reduced(model, [size * ones])[0].isfinite().all() for size in (1, 20_000, 1, 1))


@three
@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_that_are_cleared_without_a_step_do_not_come_back(set_to_none):
    """A GAN's discriminator gets such gradients from the generator's loss."""
    source = torch.Generator().manual_seed(0)
    kept, discarded = (
        torch.randn(96, 16, generator=source) @ torch.randn(16, 200, generator=source)
        for _ in range(2)
    )
    model = parallel(Given([kept.shape]))
    optimizer = torch.optim.SGD(model.parameters(), 1 / 60)
    with mock.patch.dict(os.environ, PYTORCH_MPI_GRADIENT_RANK="8"):
        for _ in range(60):
            reduced(model, [kept], set_to_none=set_to_none)
            optimizer.step()
            reduced(model, [discarded], set_to_none=set_to_none)
    assert error(-model.module.weights[0].detach(), kept) < 0.08


@three
def test_a_model_that_is_frozen_for_its_first_forward_pass_is_compressed():
    model = parallel().requires_grad_(False)
    with torch.no_grad():
        model(*noise(0))
    assert is_low_rank(reduced(model.requires_grad_(True), noise(0))[0])


@three
@pytest.mark.parametrize("shape", [(40, 128), (400, 64)])
def test_a_row_that_never_has_a_gradient_never_gets_one(shape):
    model = parallel(Given([shape]))
    for step in range(3):
        [gradient] = noise(step, shapes=[shape])
        gradient[0] = gradient[5:] = 0
        [result] = reduced(model, [gradient])
        assert result.any(1).nonzero().flatten().tolist() == [1, 2, 3, 4]


@three
@pytest.mark.parametrize(("counts_all", "fewest"), [(True, 2), (False, 2), (True, 0)])
def test_under_join_the_ranks_with_inputs_go_on(counts_all, fewest):
    model, ones, results = parallel(), [torch.ones(each) for each in SHAPES], []
    with Join([model], divide_by_initial_world_size=counts_all):
        for _ in range(12 if dist.get_rank() else fewest):
            results.append(reduced(model, ones))
    for later in zip(*results[2:], strict=True):
        share = 2 / 3 if counts_all else 1
        assert error(torch.stack(later).mean(0), share * torch.ones_like(later[0])) < 0.1
    assert_same_on_all_ranks(reduced(model, noise(0)))


def train(wrap, steps=40, context=contextlib.nullcontext):
    """Return the last loss as a share of the first."""
    torch.manual_seed(0)
    layers = nn.Embedding(30, 64, sparse=True), nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 30)
    model = nn.Sequential(*layers)
    wrapped, optimizer, losses = wrap(model), torch.optim.SGD(model.parameters(), 0.5), []
    tokens = torch.arange(dist.get_rank(), 30, dist.get_world_size())
    for _ in range(steps):
        optimizer.zero_grad()
        with context():
            losses.append(nn.functional.cross_entropy(wrapped(tokens), 29 - tokens))
            losses[-1].backward()
        optimizer.step()
    assert_same_on_all_ranks(model.parameters())
    assert model[0].weight.grad.is_sparse
    assert is_low_rank(model[1].weight.grad)
    return float(losses[-1].detach() / losses[0].detach())


@three
def test_a_model_learns_also_with_its_backward_pass_under_autocast():
    assert train(parallel) < 0.03
    assert train(parallel, context=lambda: torch.autocast("cpu")) < 0.03


@three
@pytest.mark.extended
def test_a_compiled_model_learns_whichever_wraps_which():
    compiled = functools.partial(torch.compile, backend="aot_eager")
    assert train(lambda model: compiled(DistributedDataParallel(model))) < 0.03
    assert train(lambda model: DistributedDataParallel(compiled(model))) < 0.03


@three
def test_a_copy_of_a_model_is_compressed_too_and_a_pickle_holds_no_error():
    model = parallel()
    first = reduced(model, noise(0))
    model.zero_grad()
    torch.save(model, saved := io.BytesIO())
    assert saved.tell() < 1.3 * sum(each.nbytes for each in model.parameters())
    assert_equal(reduced(copy.deepcopy(model), noise(0)), first)


@three
def test_some_of_the_ranks_compress_in_a_group_of_their_own():
    group = dist.new_group([1, 2])
    if dist.get_rank():
        model = parallel(process_group=group)
        for step in range(3):
            actual = reduced(model, noise(step))
            assert is_low_rank(actual[0])
            torch.testing.assert_close(actual[2], mean_noise(step, [1, 2])[2])


@three
@pytest.mark.parametrize("steps_before", [0, 2])
def test_the_programs_own_hook_is_in_charge_whenever_it_comes(steps_before):
    model = parallel()
    for step in range(steps_before):
        reduced(model, noise(step))
    model.register_comm_hook(None, allreduce_hook)
    torch.testing.assert_close(reduced(model, noise(5)), mean_noise(5))


@three
@pytest.mark.parametrize(("value", "rank"), [("2", 2), ("19", 20)])
def test_the_rank_can_be_chosen(value, rank):
    with mock.patch.dict(os.environ, PYTORCH_MPI_GRADIENT_RANK=value):
        assert torch.linalg.matrix_rank(reduced(parallel(), noise(0))[0].double()) == rank


@pytest.mark.ranks(3)
def test_the_default_is_exact():
    torch.testing.assert_close(reduced(parallel(), noise(0)), mean_noise(0))


TRAIN = """
    from torch.nn.parallel import DistributedDataParallel as DDP
    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            model(torch.ones(2, 1000)).sum().backward()
            optimizer.step()
    layer = lambda outputs=1000: torch.nn.Linear(1000, outputs, bias=False)
"""


def said(outcome):
    return [line for line in outcome.stderr.splitlines() if line.startswith("pytorch-mpi: gradi")]


@pytest.mark.extended
def test_rank_0_says_once_what_becomes_of_each_kind_of_model(tmp_path):
    source = f"""{TRAIN}
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
    dist.init_process_group("mpi")
    for _ in range(2):
        train(DDP(layer()))
        train(DDP(layer(1)))
        train(DDP(layer(), process_group=dist.new_group(backend="gloo")))
        hooked = DDP(layer())
        hooked.register_comm_hook(None, fp16_compress_hook)
        train(hooked)
    """
    first, *others = said(jobs.run_script(tmp_path, source, 2, **COMPRESSED).succeeded())
    # Each factor has 1,000 rows of 25 bytes.
    assert "compressed 80.0 times, from 4.00 MB to 0.05 MB, at rank 48. That takes 4.2 MB" in first
    for line, cause in zip(others, ("no dense matrix", "--backend mpi", "of its own"), strict=True):
        assert "not compressed" in line
        assert cause in line


@pytest.mark.extended
@pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 needs a GPU in this PyTorch")
def test_under_fsdp_rank_0_says_once_what_helps(tmp_path):
    source = f"""{TRAIN}
    from torch.distributed.fsdp import fully_shard
    dist.init_process_group("mpi")
    train(fully_shard(layer(), mesh=dist.init_device_mesh("cpu", (2,))))
    """
    [line] = said(jobs.run_script(tmp_path, source, 2, **COMPRESSED).succeeded())
    assert "FSDP" in line
    assert "PYTORCH_MPI_COMPRESSION=int8" in line


@pytest.mark.extended
def test_the_scale_of_a_programs_very_first_step_is_known(tmp_path):
    source = """
        from test_gradients import assert_equal, scaled_run
        dist.init_process_group("mpi")
        assert_equal(scaled_run(range(2))[0], scaled_run(range(2), enabled=False)[0])
    """
    jobs.run_script(tmp_path, source, 2, PYTHONPATH=jobs.HERE, **COMPRESSED).succeeded()


@pytest.mark.extended
def test_lbfgs_gets_exact_gradients_in_old_and_new_models(tmp_path):
    source = """
        from test_gradients import mean_noise, noise, parallel, reduced
        dist.init_process_group("mpi")
        old = parallel()
        reduced(old, noise(0))
        for model in (old, parallel()):
            def closure():
                torch.testing.assert_close(reduced(model, noise(1)), mean_noise(1, range(2)))
                return 0
            torch.optim.LBFGS(model.parameters(), max_iter=2).step(closure)
    """
    outcome = jobs.run_script(tmp_path, source, 2, PYTHONPATH=jobs.HERE, **COMPRESSED)
    assert ["LBFGS" in line for line in said(outcome.succeeded())] == [False, True]


@pytest.mark.extended
def test_ranks_with_different_settings_are_refused(tmp_path):
    source = """
        os.environ["PYTORCH_MPI_GRADIENTS"] = ["exact", "compressed"][int(os.environ["PMIX_RANK"])]
        dist.init_process_group("mpi")
    """
    outcome = jobs.run_script(tmp_path, source, 2)
    assert outcome.status != 0
    assert "PYTORCH_MPI_GRADIENTS is exact on rank 0 but compressed on rank 1" in outcome.stderr


@pytest.mark.extended
def test_boards_with_other_kernels_and_threads_keep_the_same_weights(tmp_path):
    source = """
        from torch.nn.parallel import DistributedDataParallel as DDP
        dist.init_process_group("mpi")
        torch.set_num_threads(1 + dist.get_rank())
        torch.set_float32_matmul_precision(["highest", "medium"][dist.get_rank()])
        model = DDP(torch.nn.Linear(700, 900))
        for _ in range(5):
            model.zero_grad()
            model(torch.randn(64, 700)).square().sum().backward()
            say(hash(tuple(model.module.weight.grad.flatten().tolist())))
    """
    script = jobs.write_script(tmp_path, source)
    # OpenBLAS then multiplies without fused operations.
    older = 'test "$PMIX_RANK" = 0 && export OPENBLAS_CORETYPE=Nehalem; exec python "$0"'
    command = [*jobs.mpirun(2), "sh", "-c", older, script]
    lines = jobs.finish(jobs.start(command, **COMPRESSED)).succeeded().lines
    assert len(set(lines)) == 5
    assert lines[::2] == lines[1::2]
