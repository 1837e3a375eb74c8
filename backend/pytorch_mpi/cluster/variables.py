"""Which of the user's variables reach the ranks on other hosts."""

import fnmatch
import os
import re
from collections.abc import Mapping, Sequence

from pytorch_mpi.errors import InputError

# These describe one job or one rank. Each launcher sets its own, and no pattern matches them.
_OF_A_JOB = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|NODE_RANK|MASTER_(ADDR|PORT)"
    r"|(TORCHELASTIC|SLURMD?|SRUN|PBS|PMIX?|PRTE|OPAL)_.*|OMPI_(?!MCA_).*"
    r"|PYTORCH_MPI_(JOB|PLACEMENT|LINKS|CABLES|ADDRESS|REPORT|CLAIMED_RANK|CHILD_IS_RANK)"
)
# Over ssh, each host's login sets these. Slurm starts no login shell, and passes ours on instead.
_OF_A_LOGIN = re.compile(r"PATH|LD_LIBRARY_PATH|HOME|USER|LOGNAME|SHELL|TMPDIR")
# Names that a program may well use for a setting, such as TEMP and WINDOW, do not belong here.
_OF_A_HOST = re.compile(
    r"_|(OLD)?PWD|SHLVL|BASH_ENV|MAIL|HOST(NAME|TYPE)?|(MACH|OS)TYPE|KRB5CCNAME"
    r"|(COLOR)?TERM|TERM_PROGRAM.*|TMUX(_PANE)?|STY|(WAYLAND_)?DISPLAY|XAUTHORITY"
    r"|(LD|SSH|SUDO|XDG|DBUS|GPG|VSCODE|_?CONDA|PIXI|CUDA_MPS)_.*|VIRTUAL_ENV"
    r"|.*_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|CUDA_(HOME|PATH)"
    r"|NVIDIA_(DRIVER_CAPABILITIES|REQUIRE_.*)"
)
# PyTorch's settings in which a key is a cache's.
_NO_SECRETS = ("TORCH_COMPILE_CACHE_KEY_TAG", "TORCH_COMPILE_STICKY_PGO_KEY")
# A whole word, or for those that no other word ends in, the end of one, as in PGPASSWORD.
_SECRET_WORD = re.compile(
    r"(API|ACCESS|SECRET|PRIVATE)?KEYS?|(SSH)?PASS|PWD|PAT|JWT|AUTH|AUTHORIZATION|COOKIE|WEBHOOK"
    r"|.*(TOKEN|SECRETS?|PASSWORDS?|PASSWD|PASSPHRASE|CREDENTIALS?)"
)
# A web address has a token where others have a user's name.
_SECRET_VALUE = re.compile(
    r"://[^/\s:@]*:[^/\s]*@|https?://[^/\s]+@|PRIVATE KEY--"
    r"|\bpassword=|[?&;]((\w+_)?token|api_?key|accountkey)=",
    re.IGNORECASE,
)
_ROUTES = re.compile(r"UCX_NET_DEVICES|OMPI_MCA_(pml|btl_tcp_if_(in|ex)clude)")


def set_the_route(chosen: Mapping[str, str]) -> bool:
    """Whether any of them names MPI's transport or devices."""
    return any(map(_ROUTES.fullmatch, [*chosen, *os.environ]))


def choose(options: Sequence[str]) -> dict[str, str]:
    """Return what every rank gets. Each of `options` is a NAME, a NAME=VALUE or a pattern."""
    chosen = {
        name: value
        for name, value in os.environ.items()
        if name and not (_describes_this_place(name) or _is_secret(name, value))
    }
    given: dict[str, str] = {}
    for option in options:
        name, equals, value = option.partition("=")
        if equals and is_plain_name(name):
            given[name] = value
        else:
            chosen |= {each: os.environ[each] for each in _named_by(option)}
    return chosen | given


def secrets_kept_back(chosen: Mapping[str, str]) -> list[str]:
    return sorted(
        name
        for name, value in os.environ.items()
        if name not in chosen and not _describes_this_place(name) and _is_secret(name, value)
    )


def find_secrets(chosen: Mapping[str, str]) -> dict[str, str]:
    """Return those that a rank may have. A short value would also match ordinary words."""
    return {
        name: value
        for name, value in {**os.environ, **chosen}.items()
        if len(value) >= 8 and not _describes_this_place(name) and _is_secret(name, value)
    }


def kept_from_slurm() -> dict[str, str]:
    """Return what srun must not see, since it gives all that it sees to the other hosts."""
    return {
        name: value
        for name, value in os.environ.items()
        if not (_OF_A_JOB.fullmatch(name) or _OF_A_LOGIN.fullmatch(name))
        and (_OF_A_HOST.fullmatch(name) or _is_secret(name, value))
    }


def kept_from_mpirun(*, under_slurm: bool) -> dict[str, str]:
    """It sends every OMPI_MCA_* variable by itself. ssh passes none on, and may need some."""
    kept = kept_from_slurm()
    return {name: kept[name] for name in kept if under_slurm or name.startswith("OMPI_MCA_")}


def python_path(chosen: Mapping[str, str]) -> list[str]:
    entries = filter(None, chosen.get("PYTHONPATH", "").split(os.pathsep))
    return list(map(os.path.abspath, entries))


def pack(chosen: Mapping[str, str]) -> list[list[str]]:
    """Each character stands for one byte, so that the hosts' locales change no value."""
    return [[os.fsencode(each).decode("latin-1") for each in pair] for pair in chosen.items()]


def unpack(packed: list[list[str]]) -> dict[bytes, bytes]:
    return {name.encode("latin-1"): value.encode("latin-1") for name, value in packed}


def is_plain_name(name: str) -> bool:
    """Others exist too, such as those of the functions that bash exports."""
    return name.isascii() and name.isidentifier()


def _describes_this_place(name: str) -> bool:
    return any(kind.fullmatch(name) for kind in (_OF_A_JOB, _OF_A_LOGIN, _OF_A_HOST))


def _is_secret(name: str, value: str) -> bool:
    if not value or name in _NO_SECRETS:
        return False
    words = re.findall("[A-Z]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).upper())
    return any(map(_SECRET_WORD.fullmatch, words)) or bool(_SECRET_VALUE.search(value))


def _named_by(option: str) -> list[str]:
    # A wrong word is not repeated, since it may be a secret that was meant as a value.
    if is_plain_name(option):
        if option in os.environ:
            return [option]
        raise InputError(
            f"--env names {option if option.isupper() else 'a variable'}, which is not set",
            "Export it first, and give its name without a '$'.",
        )
    if not re.fullmatch(r"\w*[*?\[][\w*?\[\]!-]*", option, re.ASCII):
        raise InputError(
            "--env was given something other than NAME, NAME=VALUE or a pattern",
            "Write a name of letters, digits and '_', or a pattern in quotes, such as 'HF_*'.",
        )
    if not (names := fnmatch.filter(os.environ, option)):
        raise InputError(
            f"--env has {option if option.isupper() else 'a pattern'}, which matches no variable",
            "Export the variables first.",
        )
    return [name for name in names if not _OF_A_JOB.fullmatch(name)]
