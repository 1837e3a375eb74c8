"""Which exported variables leave the launcher's host."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytorch_mpi.cluster import connection, protocol, variables
from pytorch_mpi.cluster.host import Host
from pytorch_mpi.errors import InputError

SETTINGS = """LR ACCELERATE_MIXED_PRECISION MAX_TOKENS TOKENIZERS_PARALLELISM MONKEY KEYBOARD TEMP
    WINDOW AUTHOR NUM_PASSES HF_HOME NVIDIA_TF32_OVERRIDE CUDA_LAUNCH_BLOCKING LANG seed
    BASH_FUNC_f%% PYTHONPATH PYTHONUNBUFFERED PYTHONHASHSEED NCCL_SOCKET_IFNAME UCX_NET_DEVICES
    OMPI_MCA_pml TORCH_COMPILE_CACHE_KEY_TAG OMP_NUM_THREADS PYTORCH_MPI_LOG
    TORCH_COMPILE_STICKY_PGO_KEY UCX_IB_PKEY"""
SECRETS = """HF_TOKEN WANDB_API_KEY AWS_SECRET_ACCESS_KEY PGPASSWORD MYSQL_PWD DB_PASS SSHPASS
    OPENAI_APIKEY github_token apiKey TOKEN2 GOOGLE_APPLICATION_CREDENTIALS DS_API_KEY
    TORCH_HUB_TOKEN OMPI_MCA_site_token"""
OF_A_HOST = """CUDA_VISIBLE_DEVICES NVIDIA_VISIBLE_DEVICES LD_PRELOAD LD_LIBRARY_PATH SSH_AUTH_SOCK
    PATH HOME USER PWD HOSTNAME DISPLAY TMPDIR XDG_RUNTIME_DIR CONDA_PREFIX"""
OF_A_JOB = """RANK LOCAL_RANK WORLD_SIZE MASTER_ADDR MASTER_PORT SLURM_PROCID PMIX_RANK OPAL_PREFIX
    TORCHELASTIC_RUN_ID PYTORCH_MPI_JOB PYTORCH_MPI_LINKS NODE_RANK"""


@pytest.fixture
def exported(monkeypatch):
    names = f"{SETTINGS} {SECRETS} {OF_A_HOST} {OF_A_JOB}".split()
    monkeypatch.setattr(os, "environ", {name: f"value of {name}" for name in names})
    return os.environ


def test_settings_leave_and_secrets_are_named(exported):
    chosen = variables.choose([])
    del chosen["PYTEST_CURRENT_TEST"]
    assert chosen == {name: exported[name] for name in SETTINGS.split()}
    assert variables.secrets_kept_back(chosen) == sorted(SECRETS.split())


@pytest.mark.parametrize(
    ("value", "is_secret"),
    [
        ("postgres://me:pw@db/runs", True),
        ("redis://:pw@cache", True),
        ("https://a.example/simple https://me:p@ss@b.example/simple", True),
        ("https://ghp_abc@git.example/x", True),
        ("https://a.example/x?a=1&access_token=abc", True),
        ("host=db user=me password=pw", True),
        ("AccountName=me;AccountKey=abc", True),
        ("-----BEGIN OPENSSH PRIVATE KEY-----\nabc", True),
        ("http://proxy.example:3128/a@b", False),
        ("ssh://git@git.example/x", False),
        ("me@example.org", False),
    ],
)
def test_a_value_can_make_a_secret(exported, value, is_secret):
    exported["SOURCE"] = value
    chosen = variables.choose([])
    assert (
        ("SOURCE" not in chosen) == ("SOURCE" in variables.secrets_kept_back(chosen)) == is_secret
    )


def test_names_values_and_patterns_send_more(exported):
    chosen = variables.choose(["HF_HOME=/a=*", "HF_*", "LD_[LP]*", "MASTER_PORT"])
    more = {"HF_TOKEN", "LD_PRELOAD", "LD_LIBRARY_PATH", "MASTER_PORT"}
    assert chosen.keys() - {*SETTINGS.split(), "PYTEST_CURRENT_TEST"} == more
    assert chosen["HF_HOME"] == "/a=*"
    assert "HF_TOKEN" not in variables.secrets_kept_back(chosen)
    assert exported.keys() - variables.choose(["*"]).keys() == set(OF_A_JOB.split())


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("ABSENT_*", "ABSENT_*, which matches no variable"),
        ("hunter2*", "a pattern, which matches no variable"),
        ("HF_*=hunter2", "something other than"),
        ("hunter2!", "something other than"),
        ("hunter2", "a variable, which is not set"),
    ],
)
def test_a_wrong_option_is_refused_and_not_repeated(exported, option, message):
    with pytest.raises(InputError) as refusal:
        variables.choose([option])
    assert message in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


def test_srun_is_given_names_only_and_none_of_a_secret(exported):
    exported.update(SLURM_JOB_ID="1", ALL="would mean all of them")
    [option] = [word for word in connection.remote_shell(Host("a")) if word.startswith("--export=")]
    names = set(option.removeprefix("--export=").split(","))
    assert names >= {"LR", "PYTHONPATH", "PATH", "HOME"}
    assert names.isdisjoint({*SECRETS.split(), "ALL", "CUDA_VISIBLE_DEVICES", "SSH_AUTH_SOCK"})


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.binary(min_size=1), st.binary()))
def test_any_bytes_arrive_unchanged_in_one_line(sent):
    decoded = {os.fsdecode(name): os.fsdecode(value) for name, value in sent.items()}
    [line] = protocol.encode(variables.pack(decoded)).splitlines()
    assert variables.unpack(protocol.decode(line)) == sent
