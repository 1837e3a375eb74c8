"""One rank of a comparison of codecs: `compression_ranks.py PART SAMPLES RESULTS`."""

import functools
import json
import sys
from pathlib import Path

import contenders
import language_model
import torch
import torch.distributed as dist
from names import GLOO, Json

from pytorch_mpi.bench import timing

SIZES = (8 << 20, 32 << 20)
LOSS_STEPS, STEPS_BETWEEN_LOSSES = 200, 20
Groups = dict[str, dist.ProcessGroup]


def groups_for(*settings: str) -> Groups:
    groups = {setting: contenders.group_with(setting) for setting in settings}
    return groups | {GLOO: dist.new_group(backend="gloo")}


def time_all_reduce(label: str, values: torch.Tensor, groups: Groups, samples: int) -> Json:
    tensor, exact = values.clone(), values.clone()
    dist.all_reduce(exact, group=groups["off"])
    errors, loops = {}, {}
    for name, group in groups.items():
        loops[name] = timing.loop_of(functools.partial(dist.all_reduce, tensor, group=group))
        tensor.copy_(values)
        loops[name](1)
        if name == "auto" and not tensor.view(torch.uint8).equal(exact.view(torch.uint8)):
            raise SystemExit(f"Lossless compression changed an all_reduce of {label}.")
        errors[name] = float((tensor.double() - exact.double()).norm() / exact.double().norm())
    refill = timing.Refill(lambda: tensor.copy_(values), most_calls=1)
    seconds = timing.time_interleaved(loops, samples, 1e-3, refill)
    return {"values": label, "bytes": values.nbytes, "seconds": seconds, "errors": errors}


def time_gradients(samples: int) -> list[Json]:
    groups = groups_for("off", "auto", "bfloat16", "int8")
    float32 = language_model.gradients(autocast=False)
    kinds = {
        "float32": float32,
        "bfloat16": float32.bfloat16(),
        "float32 under autocast": language_model.gradients(autocast=True),
    }
    exact = {name: groups[name] for name in ("off", "auto", GLOO)}
    return [
        time_all_reduce(
            label,
            language_model.sample(values, size),
            groups if label == "float32" else exact,
            samples,
        )
        for label, values in kinds.items()
        for size in SIZES
    ]


def time_noise(samples: int) -> list[Json]:
    """Time random bits, which no codec can shorten."""
    groups = groups_for("off", "auto")
    torch.manual_seed(dist.get_rank())
    noises = (torch.randint(-(2**31), 2**31, (size // 4,), dtype=torch.int32) for size in SIZES)
    return [time_all_reduce("random bits", noise, groups, samples) for noise in noises]


def time_normal(samples: int) -> list[Json]:
    """Time values that would shrink, for links on which that does not pay."""
    groups = groups_for("off", "auto")
    del groups[GLOO]
    torch.manual_seed(dist.get_rank())
    return [time_all_reduce("float32", torch.randn(size // 4), groups, samples) for size in SIZES]


def time_steps(samples: int) -> list[Json]:
    groups = groups_for("off", "auto", "int8")
    rows = []
    for wrapper in ("DDP", "FSDP2"):
        runs = {name: language_model.Training(wrapper, group) for name, group in groups.items()}
        loops = {name: timing.loop_of(run.step) for name, run in runs.items()}
        for loop in loops.values():
            loop(1)  # DDP rebuilds its buckets in the next step, which is not a sample either.
        seconds = timing.time_interleaved(loops, samples, 1e-3)
        pairs = zip(runs["off"].model.parameters(), runs["auto"].model.parameters(), strict=True)
        if not all(torch.equal(*pair) for pair in pairs):
            raise SystemExit(f"Lossless compression changed the weights of {wrapper}.")
        rows.append({"wrapper": wrapper, "seconds": seconds})
        del runs, loops, pairs
    return rows


def follow_loss(setting: str) -> dict[int, float]:
    run = language_model.Training("DDP", contenders.group_with(setting))
    losses = {0: run.held_out_loss()}
    for step in range(1, LOSS_STEPS + 1):
        run.step()
        if step % STEPS_BETWEEN_LOSSES == 0:
            losses[step] = run.held_out_loss()
    return losses


def main() -> None:
    part, samples, path = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
    torch.set_num_threads(1)  # Idle OpenMP threads spin, and would take the ranks' cores.
    dist.init_process_group("mpi")
    timers = {
        "gradients": time_gradients,
        "noise": time_noise,
        "fast-links": time_normal,
        "steps": time_steps,
    }
    results: object
    if part == "loss":
        results = {setting: follow_loss(setting) for setting in ("off", "int8")}
    else:
        results = timers[part](samples)
    if dist.get_rank() == 0:
        path.write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
