"""Which targets a command works on."""

from collections.abc import Sequence
from dataclasses import replace

from mpiforge.config import Config, Target, targets
from mpiforge.errors import InputError
from mpiforge.machine.detection import detect
from mpiforge.settings import Settings


def select_targets(settings: Settings, config: Config, globs: Sequence[str] = ()) -> list[Target]:
    """Return the targets that --target names, or else the globs', or else this machine's."""
    if not (globs := settings.targets or globs):
        machine = detect(config.machines)
        if not machine.target:
            raise InputError(
                "no target fits this machine",
                machine.reason,
                "Pass --target with one that `mpiforge targets` lists.",
            )
        globs = [machine.target]
    chosen = targets.select(config.targets, globs, settings.torch_from)
    if not (home := settings.cuda_home):
        return chosen
    own_toolkit = {"toolkit": "system", "cuda_home": str(home.absolute())}
    return [replace(t, variant={**t.variant, **own_toolkit}) for t in chosen]


def select_target(settings: Settings, config: Config) -> Target:
    first, *others = select_targets(settings, config)
    if others:
        raise InputError(
            f"this takes one target, and --target names {len(others) + 1}",
            f"Name one, such as {first.id}.",
        )
    return first
