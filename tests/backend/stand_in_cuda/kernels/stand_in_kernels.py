"""Lets an unedited program compute on the stand-in. `import torch` calls install()."""

import ctypes
import os
import warnings
from pathlib import Path

import torch

_library = torch.library.Library("aten", "IMPL")


def native_dropout(values, p, train):
    kept = torch.empty_like(values).bernoulli_(1 - p if train is not False else 1).bool()
    return values * kept / (1 - p if train is not False and p < 1 else 1), kept


# SyncBatchNorm's five operators, which PyTorch has only for CUDA.


def _by_channel(values):
    return values.transpose(0, 1).flatten(1)


def _spread(per_channel, like):
    return per_channel.view(1, -1, *[1] * (like.dim() - 2))


def batch_norm_stats(values, eps):
    variance, mean = torch.var_mean(_by_channel(values), 1, correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    _, means, invstds, running_mean, running_variance, momentum, eps, counts
):
    total = counts.sum()
    shares = counts[:, None] / total
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_variance.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(values, weight, bias, mean, invstd, _):
    scale = invstd if weight is None else invstd * weight
    result = (values - _spread(mean, values)) * _spread(scale, values)
    return result if bias is None else result + _spread(bias, values)


def batch_norm_backward_reduce(gradient, values, mean, invstd, *_):
    plain = _by_channel(gradient).sum(1)
    weighted = _by_channel(gradient * (values - _spread(mean, values))).sum(1)
    return plain, weighted, weighted * invstd, plain.clone()


def batch_norm_backward_elemt(gradient, values, mean, invstd, weight, plain, weighted, counts):
    total = counts.sum()
    along = (values - _spread(mean, values)) * _spread(weighted * invstd**2 / total, values)
    scale = invstd if weight is None else invstd * weight
    return (gradient - _spread(plain / total, values) - along) * _spread(scale, values)


_COMPOSED = (
    native_dropout,
    batch_norm_stats,
    batch_norm_gather_stats_with_counts,
    batch_norm_elemt,
    batch_norm_backward_reduce,
    batch_norm_backward_elemt,
)


# CUDA's kernels for sparse tensors also make the host wait, for the number of entries.


def _coalesce(sparse):
    return sparse.cpu().coalesce().to(sparse.device)


def _add(one, other, *, alpha=1, out):
    total = torch.add(one.cpu(), other.cpu(), alpha=alpha).to(out.device)
    return out.copy_(total) if out.is_sparse else out.resize_as_(total).copy_(total)


def install():
    runtime = ctypes.CDLL(None)
    if not hasattr(runtime, "stand_in_model_kernels"):
        return
    seconds = ctypes.c_double(float(os.environ.get("STAND_IN_LATENESS", 0)))
    rank = os.environ.get("RANK") or os.environ.get("OMPI_COMM_WORLD_RANK", 0)
    seed = 1000 * int(os.environ.get("STAND_IN_SEED", 1)) + int(rank)
    runtime.stand_in_model_copies(ctypes.c_double(0), seconds, ctypes.c_double(0), seed)
    runtime.stand_in_model_kernels(seconds)
    runtime.stand_in_set_watchdog(ctypes.c_double(float(os.environ.get("STAND_IN_WATCHDOG", 0))))

    left_out = "".join(f" aten::{kernel.__name__} " for kernel in _COMPOSED)
    kernels = ctypes.CDLL(Path(__file__).with_name("libkernels.so"))
    kernels.stand_in_replace_kernels(left_out.encode())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of replacing kernels.
        for kernel in _COMPOSED:
            _library.impl(kernel.__name__, kernel, "CUDA")
        _library.impl("_coalesce", _coalesce, "SparseCUDA")
        _library.impl("add.out", _add, "SparseCUDA")
    # These would go round the operators, to libraries that need a real GPU.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
