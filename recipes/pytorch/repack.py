"""Unpacks the wheel into the prefix. It runs on the build machine's Python, so it cross-builds."""

import compileall
import os
import shutil
import sys
import zipfile
from email.parser import HeaderParser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import parse_tag
from packaging.version import Version


def unpack(site: Path) -> Path:
    """Return the wheel's .dist-info folder."""
    wheels = list(Path().glob("*.whl"))
    if len(wheels) != 1 or not zipfile.is_zipfile(wheels[0]):
        sys.exit("error: the source is not a whole wheel. Pass --source pytorch=FILE.whl.")
    with zipfile.ZipFile(wheels[0]) as wheel:
        for member in wheel.infolist():
            path = Path(wheel.extract(member, site))
            if member.external_attr >> 16 & 0o100:
                path.chmod(0o755)
    for info in site.glob("torch-*.dist-info"):
        return info
    sys.exit(f"error: {wheels[0].name} is not a wheel of torch.")


def check_fits_target(info: Path) -> None:
    machine, series = os.environ["MACHINE"], os.environ["TORCH_SERIES"]
    python = f"cp{sys.version_info.major}{sys.version_info.minor}"
    names = HeaderParser().parsestr((info / "WHEEL").read_text()).get_all("Tag", [])
    tags = (tag for name in names for tag in parse_tag(name))
    if not any(tag.abi == python and tag.platform.endswith(machine) for tag in tags):
        sys.exit(
            f"error: the wheel is for {', '.join(names)}, and the target needs {python} on "
            f"{machine}. Choose another wheel or target."
        )
    version = Version(info.name.removeprefix("torch-").removesuffix(".dist-info"))
    if f"{version.major}.{version.minor}" != series:
        sys.exit(f"error: the wheel holds PyTorch {version}. Choose a target that ends in it.")


def keep_from_pip(info: Path) -> None:
    # pip refuses to remove a package that has no RECORD, so it cannot replace this one.
    (info / "RECORD").unlink()
    (info / "INSTALLER").write_text("conda\n")
    # These come from conda or the system, and pip would add PyPI's builds for other GPUs.
    lines = (info / "METADATA").read_text(encoding="utf-8").splitlines(keepends=True)
    kept = (line for line in lines if not is_gpu_requirement(line))
    (info / "METADATA").write_text("".join(kept), encoding="utf-8")


def is_gpu_requirement(line: str) -> bool:
    field, _, value = line.partition(":")
    if field != "Requires-Dist":
        return False
    return Requirement(value.strip()).name.startswith(("nvidia", "cuda", "triton"))


def main() -> None:
    site = Path(os.environ["SP_DIR"])
    info = unpack(site)
    check_fits_target(info)
    keep_from_pip(info)
    Path("wheel-licenses").mkdir()
    for licence in (*info.rglob("LICENSE*"), *info.rglob("NOTICE*")):
        shutil.copy(licence, f"wheel-licenses/{'-'.join(licence.relative_to(info).parts)}")
    compileall.compile_dir(site, quiet=2, workers=int(os.environ["CPU_COUNT"]))


if __name__ == "__main__":
    main()
