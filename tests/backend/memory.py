"""What the kernel says of memory."""

from pathlib import Path


def kernel_figure(path, name):
    """Return a line of a /proc file that is given in kB, in bytes."""
    line = next(line for line in Path(path).read_text().splitlines() if line.startswith(name))
    return int(line.split()[1]) * 1024


def peak():
    return kernel_figure("/proc/self/status", "VmHWM:")
