"""One rank of a comparison: `ranks.py PLAN RESULTS`. measure.py writes the plan."""

import importlib
import json
import re
import socket
import sys
from pathlib import Path

import contenders
import torch
import torch.distributed as dist
import training
from names import BUILTIN, IDLE, OURS, UNCOMPRESSED, Json

from pytorch_mpi.bench import timing
from pytorch_mpi.bench.cases import Case

SECONDS_PER_SAMPLE = 0.04
Groups = dict[str, dist.ProcessGroup]


def without_builtin(groups: Groups) -> Groups:
    return {name: group for name, group in groups.items() if name != BUILTIN}


def time_collective(case: Case, groups: Groups, plan: Json) -> Json:
    if plan["only_gloo"]:
        loops = contenders.loops_for(case, without_builtin(groups))
    else:
        loops = contenders.loops_for(case, groups, Path(plan["c_library"]))
    contenders.require_right(case, loops)
    seconds = timing.time_interleaved(loops, plan["samples"], SECONDS_PER_SAMPLE, case.refill())
    contenders.require_right(case, loops)
    return {"operation": case.operation, "bytes": case.bytes, "seconds": seconds}


def time_overhead(groups: Groups, samples: int) -> Json:
    """Time the smallest call beside PyTorch's fake backend, which shows what none can avoid."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # Registers it.
    case = Case("all_reduce", "float32", 4)
    loops = contenders.loops_for(case, groups)
    loops[IDLE] = timing.loop_of(case.call_on(dist.new_group(backend="fake")))
    return timing.time_interleaved(loops, samples, SECONDS_PER_SAMPLE)


def time_half_precision(groups: Groups, samples: int) -> Json:
    loops, refills = {}, []
    for dtype in ("float32", "bfloat16", "float16"):
        case = Case("all_reduce", dtype, (16 << 20) * getattr(torch, dtype).itemsize)
        loops[dtype] = timing.loop_of(case.call_on(groups[OURS]))
        contenders.require_right(case, {OURS: loops[dtype]})
        refills.append(case.refill())
    most_calls = min(each.most_calls for each in refills)
    refill = timing.Refill(lambda: [each.restore() for each in refills], most_calls)
    return timing.time_interleaved(loops, samples, 4 * SECONDS_PER_SAMPLE, refill)


def time_training(groups: Groups, batch: int, samples: int) -> Json:
    steps = training.checked_steps(groups, batch)
    return timing.time_interleaved(steps, samples, SECONDS_PER_SAMPLE)


def peak_memory() -> int:
    (kilobytes,) = re.findall(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def extra_memory() -> Json:
    """Return how far a 1 GiB all-reduce raises the peak, in groups that have no scratch yet."""
    tensor = torch.empty(1 << 28)
    extra = {}
    groups = contenders.new_groups()
    for name, group in groups.items():
        tensor.fill_(dist.get_rank() + 1)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
        before = peak_memory()
        dist.all_reduce(tensor, group=group)
        extra[name] = timing.max_over_ranks(peak_memory() - before)
        if set(map(float, tensor.aminmax())) != {sum(range(group.size() + 1))}:
            raise SystemExit(f"{name} gave a wrong all_reduce of 1 GiB.")
    contenders.drain(groups)
    return extra


def require_placement(ranks_on_each: int) -> None:
    hosts = [""] * dist.get_world_size()
    dist.all_gather_object(hosts, socket.gethostname())
    if hosts != [host for host in dict.fromkeys(hosts) for _ in range(ranks_on_each)]:
        raise SystemExit(f"mpirun put the ranks on {hosts}, and not {ranks_on_each} on each host.")


def main() -> None:
    plan = json.loads(sys.argv[1])
    torch.set_num_threads(1)  # Idle OpenMP threads spin, and would take the ranks' cores.
    dist.init_process_group("mpi")
    require_placement(plan["ranks_on_each"])
    groups = contenders.new_groups()
    if plan["is_shaped"]:
        groups[UNCOMPRESSED] = contenders.group_with("off")
    results: Json = {
        "torch": str(torch.__version__),
        "ranks": dist.get_world_size(),
        "collectives": [
            time_collective(Case(operation, plan["dtype"], size), groups, plan)
            for operation, size in plan["cases"]
        ],
    }
    if plan["extras"]:
        results["overhead"] = time_overhead(groups, plan["samples"])
        results["half_precision"] = time_half_precision(groups, plan["samples"])
        results["training"] = time_training(groups, 4, plan["samples"])
        results["extra_memory"] = extra_memory()
    if plan["trains"]:
        # With this batch, the backward pass lasts long enough to need the core that sends.
        results["training"] = time_training(without_builtin(groups), 32, plan["samples"])
    if dist.get_rank() == 0:
        Path(sys.argv[2]).write_text(json.dumps(results))
    contenders.drain(groups)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
