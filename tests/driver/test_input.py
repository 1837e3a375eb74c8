"""Files as people save them are read as meant, and bad input gets one message."""

import time

import pytest
import yaml
from forge import TARGET
from hypothesis import given
from hypothesis import strategies as st

from mpiforge.config import document
from mpiforge.config.variants import load_config
from mpiforge.errors import InputError
from mpiforge.settings import DATA

MINE = """\
systems:
  desk: {platform: linux-64}
matrix:
  - system: desk
    cuda: 12.9
    python: [3.10, 3.12]
    torch: 2.10
"""


def load(path):
    return load_config([path])


@pytest.mark.parametrize(
    "saved",
    [
        MINE.encode(),
        MINE.replace("\n", "\r\n").encode("utf-8-sig"),
        MINE.replace("\n", "\r").encode(),
        MINE.encode("utf-16"),
        f"\ufeff{MINE}".encode("utf-16-be"),
        MINE.replace("12.9", "&v 12.9").replace("2.10", "&v 2.10").encode(),
        MINE.upper().encode(),
        ("---\n\n# mine\n" + MINE.replace("\n", "  \n\n") + "---\n").encode(),
        MINE.replace("3.10", "'3.10'").replace("- system: desk", "- <<: {system: desk}").encode(),
    ],
    ids=[
        "plain",
        "crlf-bom",
        "cr",
        "utf-16",
        "utf-16-be",
        "anchor-twice",
        "upper-case",
        "blank-lines",
        "quoted-and-merged",
    ],
)
def test_a_variant_file_means_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "mine.yaml").write_bytes(saved)
    ids = [target.id for target in load(tmp_path).targets if target.system == "desk"]
    assert ids == ["desk-cu129-py310-torch2.10", "desk-cu129-py312-torch2.10"]


def test_an_unquoted_3_10_reaches_the_builder_as_written(forge):
    forge.recipe("app", package={"name": "app", "version": "${{ python }}"})
    (forge.root / "mine.yaml").write_text(MINE)
    assert forge.json("plan", "--target", "DESK-*-py310-*")[0]["version"] == "3.10"


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (MINE.replace("python:", "pyhton:"), 6, "unknown key 'pyhton'\n  Did you mean python?"),
        (MINE.replace("3.12]", "3.12"), 7, "broken YAML"),
        (MINE.replace("    cuda", "\tcuda"), 5, "indent with spaces"),
        (MINE.replace("12.9", "12,9"), 5, "a version like 3.12, not '12,9'"),
        (MINE.replace("system: desk", "system: dsk"), 4, "Did you mean desk?"),
        (MINE.replace("    torch: 2.10\n", ""), 4, "'torch' is missing"),
        (MINE + "matrix: []\n", 8, "matrix is given twice"),
        (MINE + "---\nmatrix: []\n", 9, "a second YAML document"),
        ("variant:\n  python: [3.10, 3.11]\n", 2, "exactly one value"),
        ("exclude:\n- {match: {cuda: '>= x'}, reason: no}\n", 2, "cannot read the condition"),
        ("a: &a [*a]\n", 1, "Check the brackets and the aliases"),
        ("\nmatrix: *all\n", 2, "Put quotes around a value that starts with *"),
        ("- just a list\n", 1, "expected `key: value` pairs"),
        ("\n\nmatrix: \0\n", 3, "broken YAML"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(tmp_path, text, line, words):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError) as raised:
        load(tmp_path)
    assert str(raised.value).startswith(f"{tmp_path}/mine.yaml:{line}: ")
    assert words in str(raised.value)


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30)
)
VERSIONS = "[" + ", ".join(f"1.{n}" for n in range(500)) + "]"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# padding\n" * 100_001, "over 1 MB"),
        (ALIAS_BOMB, "aliases"),
        ("a: " + "[" * 400_000, "deep|depth"),
        (
            f"matrix: {{system: x86cpu, cuda: &v {VERSIONS}, python: *v, torch: *v}}",
            "over 20,000 targets",
        ),
    ],
    ids=["size", "aliases", "depth", "matrix"],
)
def test_input_past_a_limit_is_refused_at_once(tmp_path, text, words):
    (tmp_path / "mine.yaml").write_text(text)
    started = time.process_time()
    with pytest.raises(InputError, match=words):
        load(tmp_path)
    assert time.process_time() - started < 1


def plain(node):
    if isinstance(node.value, dict):
        return {key: plain(child) for key, child in node.value.items()}
    return [plain(item) for item in node.value] if isinstance(node.value, list) else node.value


words = st.text("abc.013-é: #'", min_size=1).map(str.strip).filter(bool)
trees = st.recursive(words, lambda inner: st.lists(inner) | st.dictionaries(words, inner))


@given(tree=trees, flow=st.booleans(), newline=st.sampled_from(["\n", "\r\n"]))
def test_any_tree_of_text_is_read_back_unchanged(tmp_path_factory, tree, flow, newline):
    path = tmp_path_factory.getbasetemp() / "tree.yaml"
    text = yaml.safe_dump(tree, default_flow_style=flow, allow_unicode=True)
    path.write_text(text, encoding="utf-8-sig", newline=newline)
    assert plain(document.load(path)) == tree


@given(data=st.data(), name=st.sampled_from(["targets.yaml", "sources.yaml", "machines.yaml"]))
def test_a_mangled_file_is_read_or_refused_and_never_crashes(tmp_path_factory, data, name):
    text = (DATA / "variants" / name).read_text()
    start = data.draw(st.integers(0, len(text)))
    junk = data.draw(st.text("[]{}:,*&!-?|>'\" \n~a1", max_size=4))
    path = tmp_path_factory.getbasetemp() / "mangled.yaml"
    path.write_text(text[:start] + junk + text[start + data.draw(st.integers(0, 30)) :])
    try:
        assert load(path).targets
    except InputError as error:
        assert ".yaml:" in error.summary


def test_a_users_file_overrides_and_a_namesake_replaces(tmp_path):
    (tmp_path / "mine.yaml").write_text("variant: {c_compiler_version: 13}")
    # Rules, which come after `variant`, choose the compilers of source builds.
    prebuilt = (target for target in load(tmp_path).targets if target.provider != "source")
    assert {target.variant["c_compiler_version"] for target in prebuilt} == {"13"}
    (tmp_path / "targets.yaml").write_text(MINE + "providers: {own: }\nchannels: conda-forge\n")
    assert {target.system for target in load(tmp_path).targets} == {"desk"}


def test_an_unknown_target_gets_the_nearest(forge):
    assert f"Did you mean {TARGET}?" in forge.error("plan", "--target", TARGET.replace(".", ""))
    assert "Did you mean 'x86cpu-*'?" in forge.error("plan", "--target", "x86cpu")


def test_an_excluded_target_gives_its_reason(forge):
    forge.variants(exclude=[{"match": {"python": ">=3.12,<3.13"}, "reason": "[bold]Not today."}])
    assert "[bold]Not today." in forge.error("build")
    assert "3.12" not in {target["python"] for target in forge.json("targets", "*")}


def test_a_dependency_cycle_is_spelled_out(chain):
    chain.recipe("zlow", needs=["app"])
    assert "app -> mid -> zlow -> app" in chain.error("build")
    assert not chain.channel.exists()


@pytest.mark.parametrize(
    ("addition", "words"), [("bild: {}", "unknown top-level field 'bild'"), ("a: b: c", "broken")]
)
def test_a_broken_recipe_is_named_with_its_line(forge, addition, words):
    (forge.recipes / "app").mkdir()
    path = forge.recipes / "app/recipe.yaml"
    path.write_text(f"package:\n  name: app\n  version: '1'\n{addition}\n")
    message = forge.error("lint")
    assert message.startswith(f"{path}:4: ")
    assert words in message


def test_a_recipe_saved_on_windows_builds(forge):
    forge.recipe("app", build={"script": {"file": "build.sh"}})
    (forge.recipes / "app/build.sh").write_text("mkdir $PREFIX/share\ntouch $PREFIX/share/app\n")
    for path in (forge.recipes / "app").iterdir():
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    forge.run("build")
    assert forge.names() == ["app"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["biuld"], "build"),
        (["build", "--jobs", "0"], "--jobs"),
        (["build", "--source", "ucx"], "NAME=PATH"),
        (["build", "--source", "ucx=missing.tar.gz"], "does not exist"),
        (["build", "--torch-from", "conda"], "Did you mean conda-forge?"),
        (["build", "--channel", "mine.yaml"], "is a file"),
        (["build", "--recipes", "vendor"], "holds no recipes"),
    ],
)
def test_bad_usage_exits_2_with_one_message(forge, arguments, words):
    assert words in forge.error(*arguments)


@pytest.mark.parametrize(("word", "meant"), [("no", "false"), ("Off", "false"), ("YES", "true")])
def test_a_switch_takes_the_usual_words(tmp_path, word, meant):
    (tmp_path / "mine.yaml").write_text(f"variant: {{rdma: {word}}}")
    assert {target.variant["rdma"] for target in load(tmp_path).targets} == {meant}


def test_a_variant_key_that_is_misspelt_or_missing_is_named(forge):
    forge.recipe("app", package={"name": "app", "version": "${{ release }}"})
    assert "has no variant key 'release'" in forge.error("plan")
    (forge.root / "mine.yaml").write_text("variant:\n  release: 1\n  rdam: false\n")
    message = forge.error("plan")
    assert "mine.yaml:3: unknown key 'rdam'" in message
    assert "Did you mean rdma?" in message
