"""Finds a Hugging Face model in this machine's cache, into which it is downloaded if need be."""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pytorch_mpi.errors import CommandError, InputError, excerpt
from pytorch_mpi.findings import sanitize
from pytorch_mpi.sync.files import Tree

# Many repositories hold the weights several times over.
_NOT_FOR_PYTORCH = re.compile(
    r"(coreml|metal|onnx|openvino|original|runs)/.*"
    r"|.*\.(h5|msgpack|ot|onnx(_data)?|tflite|mlmodel|gguf)(\.index\.json)?"
)
_PICKLED = re.compile(r".*\.(bin|pth?|ckpt)(\.index\.json)?")
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)(\.\w+)")
_SAFE = ".safetensors"
_NAME = re.compile(
    r"(?P<name>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w.-]*(/\w[\w.-]*)*))?", re.ASCII
)
_LISTING_SECONDS = 15


class _Source(NamedTuple):
    name: str
    revision: str
    cache: Path

    @property
    def folder(self) -> Path:
        return self.cache / f"models--{self.name.replace('/', '--')}"

    @property
    def snapshot(self) -> Path:
        """A revision that is no branch or tag is a commit."""
        reference = self.folder / "refs" / self.revision
        commit = reference.read_text().strip() if reference.is_file() else self.revision
        return self.folder / "snapshots" / commit


def at_revision(name: str, revision: str | None) -> str:
    return f"{name}@{revision}" if revision else name


def find(wanted: str, say: Callable[[str], None]) -> Tree:
    source = _locate(wanted)
    name, _, cache = source
    if not (listing := _ask_hub(source)):
        say(f"the hub did not give {name}, so the copy in this machine's cache is taken")
        return _tree(source)
    commit, sizes = listing
    lacking = (
        each for each in sizes if not (source.folder / f"snapshots/{commit}/{each}").exists()
    )
    cache.mkdir(parents=True, exist_ok=True)
    if (needed := sum(sizes[each] for each in lacking)) > (free := shutil.disk_usage(cache).free):
        raise CommandError(
            f"{name} needs {needed / 1e6:,.0f} MB in {cache}, and {free / 1e6:,.0f} MB are free",
            "Make room, or export HF_HOME with a folder on another disk.",
        )
    _download(source, list(sizes))
    return _tree(source)


def preview(wanted: str, file: str) -> tuple[Path, dict[str, int]]:
    """Download only that file. Return the model's folder, and the sizes of all its files."""
    source = _locate(wanted)
    if not (listing := _ask_hub(source)):
        return source.snapshot, sizes_in(source.snapshot)
    commit, sizes = listing
    # By its commit, so that the branch still leads to a whole copy, if it does.
    _download(source._replace(revision=commit), [file])
    return source._replace(revision=commit).snapshot, sizes


def sizes_in(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}


def targets_of(paths: Iterable[Path]) -> Iterator[Path]:
    """A snapshot's files are links to blobs, which may be links again."""
    for path in paths:
        while path.is_symlink() and path.is_file():
            path = Path(os.path.normpath(path.parent / path.readlink()))
            yield path


def _locate(wanted: str) -> _Source:
    if not (parts := _NAME.fullmatch(wanted)):
        raise InputError(
            f"{excerpt(wanted)} is neither a folder nor a model's name",
            "Write a name as in distilbert/distilgpt2, or check the folder's path.",
        )
    try:
        from huggingface_hub.constants import HF_HUB_CACHE
    except ImportError:
        raise CommandError(
            "a model's name needs huggingface_hub, which comes with transformers and with vLLM",
            "Run `python -m pip install huggingface_hub`.",
        ) from None
    cache = Path(HF_HUB_CACHE).expanduser().absolute()
    return _Source(parts["name"], parts["revision"] or "main", cache)


def _ask_hub(source: _Source) -> tuple[str, dict[str, int]] | None:
    """Return the commit and the sizes of PyTorch's files, or None if the copy here has to do."""
    import huggingface_hub as hub

    # The library raises the errors of whichever HTTP client its release uses.
    try:
        listing = hub.model_info(
            source.name, revision=source.revision, files_metadata=True, timeout=_LISTING_SECONDS
        )
    except Exception as error:
        if has_all_weights([each for each in _files_of(source) if "/snapshots/" in each]):
            return None
        raise _cannot_download(source.name, error) from None
    sizes = {each.rfilename: each.size or 0 for each in listing.siblings or ()}
    wanted = choose_files(list(sizes))
    if not any(map(is_weights, wanted)):
        raise CommandError(
            f"{source.name} has no weights for PyTorch",
            "Download the files that you need, and copy them with `pytorch-mpi sync PATH`.",
        )
    # A mirror of the hub may list no sizes.
    for name in (each for each in wanted if is_weights(each) and not sizes[each]):
        try:
            url = hub.hf_hub_url(source.name, name, revision=listing.sha)
            sizes[name] = hub.get_hf_file_metadata(url, timeout=_LISTING_SECONDS).size or 0
        except Exception as error:
            raise _cannot_download(source.name, error) from None
    return listing.sha, {name: sizes[name] for name in wanted}


def _download(source: _Source, files: list[str]) -> None:
    import huggingface_hub as hub

    try:
        hub.snapshot_download(source.name, revision=source.revision, allow_patterns=files)
    except Exception as error:
        raise _cannot_download(source.name, error) from None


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
    sets = {(m[1], m[2], m[3]) for m in map(_SHARD.fullmatch, names) if m}
    is_whole = all(shard in names for each in sets for shard in _list_shards(*each))
    return is_whole and any(is_weights(n) and not n.endswith(".json") for n in names)


def _list_shards(stem: str, total: str, suffix: str) -> Iterable[str]:
    """Most count from 1, but gpt-oss counts from 0."""
    index = Path(f"{stem}{suffix}.index.json")
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        files = json.loads(index.read_bytes())["weight_map"].values()
        return {str(index.parent / name) for name in files}
    return (f"{stem}-{n + 1:0{len(total)}}-of-{total}{suffix}" for n in range(int(total)))


def is_where_ranks_look(tree: Tree) -> bool:
    """Ranks get HF_HOME and its kin, but not XDG_CACHE_HOME."""
    is_named = any(map(os.environ.get, ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE")))
    return is_named or tree.root == Path.home() / ".cache/huggingface/hub"


def is_weights(name: str) -> bool:
    return name.endswith(_SAFE) or bool(_PICKLED.fullmatch(name))


def _files_of(source: _Source) -> Iterator[str]:
    """Those of its revision, with the notes on which files that lacks."""
    folder, commit = source.folder, source.snapshot.name
    places = [folder.glob(f"{each}/{commit}/**/*") for each in ("snapshots", ".no_exist")]
    for found in ([folder / "refs" / source.revision], *places):
        yield from (str(path) for path in found if path.is_file())


def _tree(source: _Source) -> Tree:
    cache, files = source.cache, list(map(Path, _files_of(source)))
    paths = [*files, *targets_of(files)]
    names = sorted({os.path.relpath(p, cache) for p in paths if p.is_relative_to(cache)})
    tops = frozenset(name.partition("/")[0] for name in names)
    return Tree(cache, names, is_named=True, only=tops)


def _cannot_download(name: str, error: Exception) -> CommandError:
    return CommandError(
        f"cannot download {name}: {sanitize(str(error))[:300]}",
        "Check its name, and that this machine has the internet. For a gated or private model, "
        "run `hf auth login` here.",
    )
