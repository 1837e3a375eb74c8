"""Replaces PyTorch's functions: all of a set, or none. Every `import torch` imports this."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch

_MODULES_WITH_COPIES = (
    "torch.distributed",
    "torch.distributed.distributed_c10d",
    "torch.distributed.device_mesh",
)

# A call's arguments by name, with defaults filled in.
Arguments = dict[str, Any]
# Calls the original with those arguments, as they are by then.
Proceed = Callable[[], Any]


class Patch(NamedTuple):
    owner: Any
    name: str
    value: object


def apply(patches: Iterable[Patch]) -> None:
    with contextlib.ExitStack() as undo:
        for owner, name, value in patches:
            before = vars(owner).get(name)
            setattr(owner, name, value)
            if before is None:
                undo.callback(delattr, owner, name)
            else:
                undo.callback(setattr, owner, name, before)
        undo.pop_all()


def in_distributed(functions: Mapping[str, object]) -> Iterator[Patch]:
    """Also where torch.distributed has imported them by name."""
    for module in filter(None, map(sys.modules.get, _MODULES_WITH_COPIES)):
        for name in functions.keys() & vars(module).keys():
            yield Patch(module, name, functions[name])


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep torch.compile out of it. Unlike torch.compiler.disable, this imports nothing yet."""
    return cast(Callable[..., Any], torch._disable_dynamo(function))


def wrap(original: Callable[..., Any], wrapper: Callable[[Proceed, Arguments], Any]) -> Any:
    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        return wrapper(lambda: original(*bound.args, **bound.kwargs), bound.arguments)

    return wrapped
