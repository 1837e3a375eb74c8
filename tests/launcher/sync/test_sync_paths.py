"""`sync PATH`, `sync --model` and `collect`."""

import json
import shutil

import pytest
from file_trees import write
from hypothesis import given, settings
from hypothesis import strategies as st
from sync_site import Site, contents

from pytorch_mpi.sync import collecting, models
from pytorch_mpi.sync.collecting import Version


@pytest.fixture
def site(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(collecting, "without_this_machine", list)
    return Site(tmp_path, monkeypatch, capfd)


def collect(site, *paths):
    status, said = site.attempt(*paths, command="collect")
    assert status == 0, said
    return said


def test_named_paths_go_although_git_ignores_them_and_nothing_else_does(site):
    write(site.work, {".gitignore": "data/\n*.bin\n", "data/a/x": "x", "data/b/y": "y"})
    write(site.work, {"w.bin": "w", "code.py": "", "data/a/.ssh/key": "", "../far/z": "z"})
    site.sync("data/a", "w.bin", "data/a/x", "../far/z")
    assert contents(site.there) == {"data/a/x": "x", "w.bin": "w"}
    assert contents(site.top / "node2/far") == {"z": "z"}
    assert site.sync("data/a", "w.bin").count("is up to date") == 2


def test_a_sync_of_the_folder_neither_removes_nor_forgets_them(site):
    write(site.work, {".gitignore": "data/\n", "data/deep/a/x": "1", "data/deep/a/y": "y"})
    site.sync("data/deep/a")
    assert "warning" not in site.sync()
    write(site.work, {"data/deep/a/x": "2"})
    (site.work / "data/deep/a/y").unlink()
    assert "warning" not in site.sync("data/deep/a")
    assert contents(site.there / "data") == {"deep/a/x": "2"}
    assert site.set_aside("removed") == {("data/deep/a/y", "y")}


def test_overwriting_and_removing_keep_to_the_named_paths(site):
    write(site.work, {"a": "ours", "b": "ours", "gone": ""})
    site.sync()
    write(site.there, {"a": "theirs", "b": "theirs"})
    (site.work / "gone").unlink()
    assert "it keeps its own 'a'" in site.sync("a")
    site.sync("--overwrite", "a")
    assert contents(site.there) == {"a": "ours", "b": "theirs", "gone": ""}
    assert site.set_aside() == {("a", "theirs")}


def test_a_named_file_does_not_count_as_the_folders_first_sync(site):
    write(site.work, {"a": ""})
    write(site.there, {"old.py": ""})
    site.sync("a")
    assert "it has 'old.py'" in site.sync()


@pytest.mark.parametrize("rules", ["data\n", ""], ids=["ignored link", "link that is sent"])
def test_data_behind_a_link_arrives_and_outlasts_a_sync_of_the_folder(site, rules):
    write(site.work, {".gitignore": rules, "../disk/set/x": "1"})
    (site.work / "data").symlink_to("../disk")
    for text in ("2", "3"):
        write(site.work, {"data/set/x": text})
        assert "warning" not in site.sync("data/set") + site.sync()
        assert (site.there / "data/set/x").read_text() == text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sync absent", "this machine has no"),
        ("sync ../home", "holds your whole home folder"),
        ("sync ../home/.ssh/id", "is not for copying"),
        ("sync --model a/../b", "nor a model's name"),
        ("sync loop", "this machine has no"),
        ("collect absent", "no host has 'absent'"),
        ("collect /", "holds your whole home folder"),
    ],
)
def test_wrong_paths_are_refused(site, words, message):
    (site.work / "loop").symlink_to("loop")
    command, *options = words.split()
    status, said = site.attempt(*options, command=command)
    assert (status, message in said) == (2, True), said


def test_files_of_one_name_that_differ_are_kept_side_by_side_and_only_once(site):
    site.use_hosts("node2", "node3")
    write(site.work, {"runs/log": "1", "runs/same": "s"})
    write(site.there, {"runs/log": "2", "runs/same": "s", "runs/a b/#2": "shard", "other": ""})
    write(site.top / "node3/work", {"runs/log": "3", "runs/a b/#3": "shard", "runs/late": "3"})
    (site.there / "runs/late").symlink_to("a b")
    assert "side by side, as 'runs/log.node2'" in collect(site, "runs")
    expected = {"log": "1", "log.node2": "2", "log.node3": "3", "same": "s", "late": "-> a b"}
    expected |= {"late.node3": "3", "a b/#2": "shard", "a b/#3": "shard"}
    assert contents(site.work) == {f"runs/{name}": text for name, text in expected.items()}
    assert collect(site, "runs").count("no new file") == 2

    write(site.there, {"runs/log": "22"})
    collect(site, "runs/log")
    assert contents(site.work / "runs") == expected | {"log.node2.2": "22"}
    # Each rank still keeps its own.
    site.sync("runs")
    assert (site.there / "runs/log").read_text() == "22"


def test_shards_that_were_saved_again_under_their_names_are_all_new_everywhere(site):
    site.use_hosts("node2", "node3")
    folders = [site.work, site.there, site.top / "node3/work"]
    for step in "123":
        for rank, folder in enumerate(folders):
            write(folder, {f"saved/{rank}.shard": step})
        collect(site, "saved")
        assert "warning" not in site.sync("saved")
        for folder in folders:
            assert [path.read_text() for path in folder.glob("saved/*.shard")] == [step] * 3
    assert {"1", "2"} <= set(contents(site.work).values())


def test_a_copy_that_sync_has_left_is_brought_only_if_this_machine_has_none(site):
    write(site.work, {"d/edited": "old", "d/lost": "lost"})
    site.sync()
    shutil.rmtree(site.work / "d")
    write(site.work, {"d/edited": "new"})
    collect(site, "d")
    assert contents(site.work) == {"d/edited": "new", "d/lost": "lost"}


def test_a_file_that_was_still_being_written_gives_way_to_the_finished_one(site):
    write(site.there, {"d/shard": "first"})
    growing = '[ "$1" = --server ] && printf " second" >>shard; exec {} "$@"'
    site.stand_in("later/rsync", f"#!/bin/sh\n{growing.format(shutil.which('rsync'))}")
    _, said = site.attempt("d", command="collect", ON_LOGIN=f"PATH={site.top}/later:$PATH")
    assert "'d/shard' changed there meanwhile" in said
    write(site.there, {"d/shard": "first second third"})
    collect(site, "d")
    assert (site.work / "d/shard").read_text() == "first second third"


def test_a_file_in_a_folders_place_is_named_and_the_rest_arrives(site):
    write(site.work, {"d/a": "ours"})
    write(site.there, {"d/a/b": "b", "d/c": "c"})
    status, said = site.attempt("d", command="collect")
    assert (status, "the place of the folder of its 'd/a/b'" in said) == (1, True)
    assert contents(site.work) == {"d/a": "ours", "d/c": "c"}


def test_a_link_to_what_is_not_sent_draws_a_warning(site):
    write(site.work, {"d/a": "", "e/b": ""})
    (site.work / "d/inner").symlink_to("a")
    (site.work / "d/outer").symlink_to("../e/b")
    assert site.sync("d").count("warning: these links lead to what is not sent") == 1
    assert "warning" not in site.sync("d", "e")


def test_a_model_that_lacks_a_shard_is_not_whole():
    names = [f"s/model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    assert [models.has_all_weights(names[:count]) for count in range(3)] == [False, False, True]
    assert not models.has_all_weights(["s/pytorch_model.bin.index.json"])


def test_the_index_says_which_shards_a_model_has(tmp_path):
    shards = [f"model-0000{n}-of-00002.safetensors" for n in range(3)]
    index = json.dumps({"weight_map": dict(zip("abc", shards, strict=True))})
    write(tmp_path, {"model.safetensors.index.json": index})
    names = [str(tmp_path / name) for name in shards]
    assert [models.has_all_weights(names[first:]) for first in range(3)] == [True, False, False]


def test_a_models_folder_of_links_arrives_with_what_they_lead_to(site):
    write(site.work, {"cache/blobs/1f": "weights", "cache/blobs/other": "", "cache/model/a": ""})
    (site.work / "cache/blobs/2e").symlink_to("1f")
    (site.work / "cache/model/model.safetensors").symlink_to("../blobs/2e")
    assert "warning" not in site.sync("--model", "cache/model")
    assert (site.there / "cache/model/model.safetensors").read_text() == "weights"
    assert not (site.there / "cache/blobs/other").exists()


DIGESTS = st.sampled_from("abc")
VERSIONS = st.builds(Version, DIGESTS, st.sets(DIGESTS, max_size=1), st.just(False))


@settings(derandomize=True, database=None, max_examples=300)
@given(st.none() | DIGESTS, st.dictionaries(st.sampled_from("xyz"), VERSIONS))
def test_all_that_a_host_has_written_arrives_and_what_is_new_here_keeps_its_name(ours, theirs):
    first, beside = collecting.choose(ours, theirs)
    here = {ours, *(theirs[host].digest for host in filter(None, (first, *beside)))}
    assert {each.digest for each in theirs.values() if each.digest not in each.common} <= here
    if ours and not any(ours in each.common for each in theirs.values()):
        assert first is None


def test_a_models_weights_are_taken_in_one_format():
    taken = ["config.json", "model.safetensors", "2_Dense/pytorch_model.bin", "tokenizer.model"]
    left = ["pytorch_model.bin", "tf_model.h5", "onnx/config.json", "original/a.pth", "q4.gguf"]
    left += ["metal/model.bin"]
    assert models.choose_files([*taken, *left]) == taken
    assert models.choose_files(["pytorch_model.bin"]) == ["pytorch_model.bin"]
