"""A Dockerfile that installs a target's bundle, so that building it needs no credentials."""

import re

from mpiforge.base import templating
from mpiforge.config import Config, Target
from mpiforge.config.exports import IMAGE
from mpiforge.errors import InputError

BUNDLE = "bundle"
_PLATFORMS = {"x86_64": "linux/amd64", "aarch64": "linux/arm64"}


def dockerfile(config: Config, target: Target, base: str | None) -> str:
    images = [i for i in config.exports.images if i.match.holds(target.facts)]
    # An entry with neither only adds variables.
    chosen = next((image for image in images if image.base or image.reason), None)
    if not (base := base or (chosen.base if chosen else None)):
        raise InputError(
            f"no base image is known for {target.id}",
            chosen.reason if chosen else "",
            "Pass --base with an image of Debian or Ubuntu that suits it.",
        )
    if not re.fullmatch(IMAGE, base):
        raise InputError(f"{base!r} cannot name an image", "Pass --base NAME:TAG.")
    return templating.render(
        "Dockerfile",
        target=target,
        base=base,
        platform=_PLATFORMS[target.machine],
        bundle=BUNDLE,
        environment={k: v for image in reversed(images) for k, v in image.environment.items()},
    )
