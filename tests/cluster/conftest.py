"""Builds the stack and installs it once. Each of pytest's workers gets test hosts of its own.

MPIFORGE_TEST_PREFIX names an environment to use instead, which saves the build and the install.
MPIFORGE_TEST_VLLM_PREFIX does so for the tests with vLLM, and is made if it is missing.
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import environments
import pytest
import vllm_servers
from testbed import Testbed

from mpiforge.base import files

_PROGRAMS = (
    "ip",
    "nft",
    "ssh",
    "sshd",
    "ps",
    "rsync",
    "sshfs",
    "git",
    "fish",
    "tcsh",
    "munged",
    "sbatch",
    "slurmctld",
    "slurmd",
)
_IMPORTS = "import torch._dynamo, torch.distributed.fsdp, torch.utils.tensorboard"
_DEEPSPEEDS_IMPORTS = """
import deepspeed
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2LMHeadModel
"""
_TRAINERS_IMPORTS = """
import peft
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2LMHeadModel, Trainer
"""
_SCRATCH_VARIABLE = "MPIFORGE_TEST_SCRATCH"


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        # Not under /tmp, since each test host has its own.
        folder = tempfile.mkdtemp(prefix="mpiforge-cluster-", dir="/var/tmp")
        Path(folder).chmod(0o755)
        config.add_cleanup(lambda: shutil.rmtree(folder))
        os.environ[_SCRATCH_VARIABLE] = folder


@pytest.fixture(scope="session")
def scratch(worker_id):
    folder = Path(os.environ[_SCRATCH_VARIABLE], worker_id)
    folder.mkdir(mode=0o755)
    return folder


@pytest.fixture(scope="session")
def prefix(request, scratch):
    if given := os.environ.get("MPIFORGE_TEST_PREFIX"):
        return Path(given)
    prefix, done = scratch.with_name("env"), scratch.with_name("installed")
    with files.locked(scratch.with_name("lock")):
        if not done.exists():
            items = request.session.items
            with_deepspeed = any("deepspeed" in item.path.name for item in items)
            install(
                prefix, with_deepspeed, any(item.path.name == "test_trainer.py" for item in items)
            )
            done.touch()
    return prefix


def install(prefix, with_deepspeed, with_trainer):
    specs = ["mpi4py", *["transformers 5.*"] * (with_deepspeed or with_trainer)]
    specs += ["peft", "accelerate"] * with_trainer
    environments.create(prefix, "deepspeed" if with_deepspeed else "pytorch-mpi", specs)
    python = prefix / "bin/python"
    # conda-forge's needs a gRPC for the same Abseil as PyTorch's, and there is not always one.
    subprocess.run([python, "-m", "pip", "install", "--quiet", "tensorboard==2.*"], check=True)
    # The test user cannot write bytecode, so every rank would compile these again.
    writing = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    imports = _IMPORTS + _DEEPSPEEDS_IMPORTS * with_deepspeed + _TRAINERS_IMPORTS * with_trainer
    subprocess.run([python, "-c", imports], env=writing, check=True)


@pytest.fixture(scope="session")
def may_make_hosts():
    if os.geteuid() != 0:
        pytest.skip("the test hosts need root, for their namespaces and sshd")
    path = f"{os.environ['PATH']}:/usr/sbin"
    missing = [name for name in _PROGRAMS if not shutil.which(name, path=path)]
    if missing:
        pytest.fail(f"{', '.join(missing)} missing: run tests/cluster/install.sh", pytrace=False)


@pytest.fixture(scope="session")
def testbed(may_make_hosts, scratch, prefix):
    testbed = Testbed(scratch, prefix)
    yield testbed
    testbed.close()


@pytest.fixture(scope="session")
def vllm_testbed(may_make_hosts, scratch):
    """Its environment has vLLM, and node1 has the model as an earlier download would leave it."""
    prefix = Path(os.environ.get("MPIFORGE_TEST_VLLM_PREFIX", scratch / "vllm-env"))
    if not prefix.exists():
        environments.create_with_vllm(prefix)
    (folder := scratch / "vllm-hosts").mkdir(mode=0o755)
    testbed = Testbed(folder, prefix)
    environments.download_model(testbed, vllm_servers.MODEL)
    yield testbed
    testbed.close()


@pytest.fixture
def boards(vllm_testbed):
    yield vllm_testbed
    for each in vllm_testbed.hosts:
        each.reset()


@pytest.fixture
def cluster(testbed):
    yield testbed
    for each in testbed.hosts:
        each.reset()


@pytest.fixture
def four_hosts(testbed):
    scratch = Path(tempfile.mkdtemp(dir=testbed.scratch))
    scratch.chmod(0o755)
    made = Testbed(scratch, testbed.prefix, count=4)
    yield made
    made.close()


@pytest.fixture
def node1(cluster):
    """The host that the user sits at."""
    return cluster.hosts[0]
