"""For hooks that run inside a backward pass."""

from collections.abc import Callable

from torch.autograd import Variable

from pytorch_mpi.torch.patches.patching import untraced


def at_its_end(action: Callable[[], None]) -> None:
    """That is after DDP's own last action, which the pass has yet to queue."""
    queue = Variable._execution_engine.queue_callback
    queue(untraced(lambda: queue(untraced(action))))
