"""Downloads the packages that a step will need, while the step before it compiles."""

import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mpiforge.base import conda
from mpiforge.errors import MpiforgeError
from mpiforge.machine.detection import virtual_packages_for
from mpiforge.planning.plan import Step


def start(step: Step, channels: Sequence[str], scratch: Path) -> None:
    """Nothing waits for it: the builder shares the cache, and fetches whatever is missing."""
    threading.Thread(target=_fetch, args=(step, channels, scratch), daemon=True).start()


def _fetch(step: Step, channels: Sequence[str], scratch: Path) -> None:
    recipe, target = step.package.recipe, step.target
    ours = {record.package for record in step.needs}
    links = [f"{name} * {link['build']}" for name, link in step.record.inputs.links.items()]
    for specs, platform in (
        (recipe.foreign_specs(recipe.build_specs, ours), conda.this_platform()),
        (recipe.foreign_specs(recipe.host_specs, ours) + links, target.platform),
    ):
        # The builder meets the same failure later, and explains it.
        with suppress(MpiforgeError, OSError), tempfile.TemporaryDirectory(dir=scratch) as prefix:
            if specs:
                packages = conda.solve(specs, channels, platform, virtual_packages_for(target))
                # py-rattler fills its cache only by installing.
                conda.install(packages, Path(prefix), platform)
