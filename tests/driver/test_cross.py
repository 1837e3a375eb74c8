import platform
import subprocess
from pathlib import Path

import pytest

MOUNT = "mount -t binfmt_misc binfmt_misc /proc/sys/fs/binfmt_misc"
PROGRAM = r"""
#include <stdio.h>
#include <sys/utsname.h>
int main(void) { struct utsname name; uname(&name); return puts(name.machine) < 0; }
"""


@pytest.mark.full
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it cross-builds from x86")
def test_a_recipe_is_cross_built_and_its_tests_run_under_qemu(forge):
    if subprocess.run(["unshare", "-Urm", "sh", "-c", MOUNT]).returncode != 0:
        pytest.skip("this kernel allows no private binfmt_misc")
    forge.use_conda_forge()
    forge.env["MPIFORGE_TARGET"] = "jp6-cu129-py312-torch2.13"
    (forge.root / "expected").write_text("x86_64")
    forge.recipe(
        "where",
        script="mkdir $PREFIX/bin; $CC $RECIPE_DIR/where.c -o $PREFIX/bin/where",
        test=f'test "$(where)" = "$(cat {forge.root}/expected)"',
        requirements={"build": ["${{ compiler('c') }}", "${{ stdlib('c') }}"]},
    )
    (forge.recipes / "where/where.c").write_text(PROGRAM)
    assert "failed its tests" in forge.error("build", status=1)

    (forge.root / "expected").write_text("aarch64")
    (record,) = forge.json("build")
    assert (record["level"], record["subdir"]) == ("emulated", "linux-aarch64")
    assert not Path("/proc/sys/fs/binfmt_misc/aarch64").exists()
