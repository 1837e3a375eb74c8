"""Rewrites the table in targets.md from the variant files.

`update_targets.py CHANNEL...` also takes each target's level from those channels' records.
`update_targets.py --check` fails if the table is out of date.
"""

import re
import sys
from pathlib import Path

from mpiforge.channel.local import Channel
from mpiforge.channel.records import LEVELS
from mpiforge.config.targets import Target
from mpiforge.config.variants import load_config
from mpiforge.machine.selection import select_targets
from mpiforge.settings import Settings

PAGE = Path(__file__).parent / "reference/targets.md"
HEADER = "| Target | PyTorch from | Toolkit | glibc | GPUs | BLAS | Level |\n" + "|---" * 7 + "|\n"


def row(target: Target, level: str) -> str:
    variant = target.variant
    cells = (
        f"`{target.id}`",
        target.provider,
        f"{variant['toolkit']}, {variant['cuda_target'].removesuffix('-linux')}",
        variant["glibc"],
        " ".join(target.gpu_archs) or "none",
        variant["blas"],
        level,
    )
    return f"| {' | '.join(cells)} |\n"


def main(arguments: list[str]) -> int:
    text = PAGE.read_text()
    levels = dict(re.findall(r"(?m)^\| `(\S+)` \|.* \| (\S+) \|$", text))
    for channel in (argument for argument in arguments if argument != "--check"):
        for record in Channel(Path(channel)).contents().records:
            # It is built last, so its tests are those of the whole stack.
            if record.package == "pytorch-mpi":
                known = levels.get(record.target, LEVELS[0])
                levels[record.target] = max(record.level, known, key=LEVELS.index)
    targets = select_targets(Settings(), load_config(), ["*"])
    table = "".join(row(target, levels.get(target.id, LEVELS[0])) for target in targets)
    updated = text.partition(HEADER)[0] + HEADER + table
    if "--check" in arguments:
        return int(updated != text)
    PAGE.write_text(updated)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
