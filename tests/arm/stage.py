"""Lays out what rattler-build would for a native Arm build, since it cannot run here on Arm.

That is a prefix with the compilers, one with the libraries, and each recipe's patched source.
"""

import shutil
import subprocess
from pathlib import Path

from mpiforge.base import conda, files
from mpiforge.cli.options import Commands, UserPath, option
from mpiforge.machine.selection import select_target
from mpiforge.planning import source_cache
from mpiforge.planning.resolve import resolve

COMPILERS = ("gcc_linux-aarch64 13.*", "gxx_linux-aarch64 13.*", "sysroot_linux-aarch64 2.34.*")
LIBRARIES = ("python 3.12.*", "pip", "libevent", "libstdcxx", "zlib", "zstd")
BOARD = {"__linux": "5.15", "__glibc": "2.35", "__unix": "0"}


def unpack(package, cache, folder):
    [entry] = package.recipe.sources
    if package.sources:
        origin = source_cache.fetch(package.sources[0], cache)
    else:
        origin = package.recipe.folder / entry["path"]
    files.remove_tree(folder)
    if origin.is_dir():
        shutil.copytree(origin, folder, symlinks=True)
    else:
        folder.mkdir(parents=True)
        subprocess.run(["tar", "-xf", origin, "--strip-components=1", "-C", folder], check=True)
    for patch in entry.get("patches", ()):
        applying = ["patch", "-sp1", "-d", folder, "-i", package.recipe.folder / patch]
        subprocess.run(applying, check=True)
    (folder / ".version").write_text(package.recipe.version)


commands = Commands()


@commands.command()
@option("--work", type=UserPath(), required=True)
def environments(settings, config, work: Path):
    for name, specs in (("compilers", COMPILERS), ("prefix", LIBRARIES)):
        packages = conda.solve(specs, config.channels, "linux-aarch64", BOARD)
        conda.install(packages, work / name, "linux-aarch64")


@commands.command()
@option("--work", type=UserPath(), required=True)
@option("--package", required=True)
def source(settings, config, work: Path, package):
    resolution = resolve(settings, config, [select_target(settings, config)])
    [wanted] = (p for p in resolution.packages if p.recipe.name == package)
    unpack(wanted, settings.cache, work / "sources" / package)


if __name__ == "__main__":
    commands()
