"""Finds a Hugging Face model in this machine's cache, into which it is downloaded if need be."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath

from pytorch_mpi.errors import CommandError, InputError, excerpt
from pytorch_mpi.findings import sanitize
from pytorch_mpi.sync.files import Tree

# Many repositories hold the weights several times over.
_NOT_FOR_PYTORCH = re.compile(
    r"(coreml|onnx|openvino|original|runs)/.*"
    r"|.*\.(h5|msgpack|ot|onnx(_data)?|tflite|mlmodel|gguf)(\.index\.json)?"
)
_PICKLED = re.compile(r".*\.(bin|pth?|ckpt)(\.index\.json)?")
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)(\.\w+)")
_SAFE = ".safetensors"
_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_LISTING_SECONDS = 15


def find(name: str, say: Callable[[str], None]) -> Tree:
    if not _NAME.fullmatch(name):
        raise InputError(
            f"{excerpt(name)} is no model's name",
            "Write it as in distilbert/distilgpt2. Copy a folder with `pytorch-mpi sync PATH`.",
        )
    try:
        import huggingface_hub as hub
        from huggingface_hub.constants import HF_HUB_CACHE
    except ImportError:
        raise CommandError(
            "--model needs huggingface_hub, which comes with transformers",
            "Run `python -m pip install huggingface_hub`.",
        ) from None
    cache = Path(HF_HUB_CACHE).expanduser().absolute()
    folder = cache / f"models--{name.replace('/', '--')}"
    # The library raises the errors of whichever HTTP client its release uses.
    try:
        listing = hub.model_info(name, files_metadata=True, timeout=_LISTING_SECONDS)
    except Exception as error:
        # Without the hub, the copy that is here will do.
        if not has_all_weights([each for each in _files_of(folder) if "/snapshots/" in each]):
            raise _cannot_download(name, error) from None
        say(f"the hub did not give {name}, so the copy in this machine's cache is taken")
        return _tree(cache, folder)
    sizes = {each.rfilename: each.size or 0 for each in listing.siblings or ()}
    wanted = choose_files(list(sizes))
    if not any(map(_is_weights, wanted)):
        raise CommandError(
            f"{name} has no weights for PyTorch",
            "Download the files that you need, and copy them with `pytorch-mpi sync PATH`.",
        )
    lacking = (each for each in wanted if not (folder / f"snapshots/{listing.sha}/{each}").exists())
    cache.mkdir(parents=True, exist_ok=True)
    if (needed := sum(sizes[each] for each in lacking)) > (free := shutil.disk_usage(cache).free):
        raise CommandError(
            f"{name} needs {needed / 1e6:,.0f} MB in {cache}, and {free / 1e6:,.0f} MB are free",
            "Make room, or export HF_HOME with a folder on another disk.",
        )
    try:
        hub.snapshot_download(name, allow_patterns=wanted)
    except Exception as error:
        raise _cannot_download(name, error) from None
    return _tree(cache, folder)


def choose_files(names: Sequence[str]) -> list[str]:
    safe = {PurePosixPath(name).parent for name in names if name.endswith(_SAFE)}
    return [
        name
        for name in names
        if not _NOT_FOR_PYTORCH.fullmatch(name)
        and not (_PICKLED.fullmatch(name) and PurePosixPath(name).parent in safe)
    ]


def has_all_weights(names: Collection[str]) -> bool:
    """An interrupted download leaves some of a model's shards."""
    shards = Counter((m[1], int(m[2]), m[3]) for m in map(_SHARD.fullmatch, names) if m)
    is_whole = all(count == total for (_, total, _), count in shards.items())
    return is_whole and any(_is_weights(n) and not n.endswith(".json") for n in names)


def is_where_ranks_look(tree: Tree) -> bool:
    """Ranks get HF_HOME and its kin, but not XDG_CACHE_HOME."""
    is_named = any(map(os.environ.get, ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")))
    return is_named or tree.root == Path.home() / ".cache/huggingface/hub"


def _is_weights(name: str) -> bool:
    return name.endswith(_SAFE) or bool(_PICKLED.fullmatch(name))


def _files_of(folder: Path) -> Iterator[str]:
    """Those of the main branch, with the notes on which files it lacks."""
    if (branch := folder / "refs/main").is_file():
        commit = branch.read_text().strip()
        places = (folder.glob(f"{each}/{commit}/**/*") for each in ("snapshots", ".no_exist"))
        yield str(branch)
        yield from (str(path) for found in places for path in found if path.is_file())


def _tree(cache: Path, folder: Path) -> Tree:
    paths = list(_files_of(folder))
    # A snapshot's files are links to blobs, which may be links again.
    for path in map(Path, paths):
        if path.is_symlink():
            paths.append(os.path.normpath(path.parent / path.readlink()))
    names = sorted({os.path.relpath(p, cache) for p in paths if Path(p).is_relative_to(cache)})
    tops = frozenset(name.partition("/")[0] for name in names)
    return Tree(cache, names, is_named=True, only=tops)


def _cannot_download(name: str, error: Exception) -> CommandError:
    return CommandError(
        f"cannot download {name}: {sanitize(str(error))[:300]}",
        "Check its name, and that this machine has the internet. For a gated or private model, "
        "run `hf auth login` here.",
    )
