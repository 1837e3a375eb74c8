"""vLLM's options pass through `serve`, which reads some of them."""

import shlex

import pytest

from pytorch_mpi import cli
from pytorch_mpi.cli import parser
from pytorch_mpi.serving import options

CONFIG = """\
# As in vLLM's own example.
host: 0.0.0.0
tensor_parallel_size: 2
max-model-len: 4096
enforce-eager: true
enable-prefix-caching: false
served-model-name: [first, second]
compilation-config: {mode: 1}
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.chdir(tmp_path)


def test_what_is_not_ours_passes_in_its_order():
    vllms = ["-tp", "3", "--max-model-len", "-1", "-cc.mode=1", "--hf-overrides", '{"a": "-n 1"}']
    vllms += ["--served-model-name", "a", "b", "-ep", "--no-enable-prefix-caching"]
    words = ["serve", "-n", "3", "org/model", *vllms[:2], "--port", "81", *vllms[2:], "--detach"]
    chosen = parser.parse(words)
    assert (chosen.served, chosen.ranks, chosen.port, chosen.detach) == ("org/model", 3, 81, True)
    assert options.read(chosen.others).words == vllms


@pytest.mark.parametrize(
    "words",
    [
        "-tp 2",
        "-tp=2",
        "--tensor-parallel-size 2",
        "--tensor_parallel_size=2",
        "--tensor-parallel 2",
    ],
)
def test_each_of_vllms_spellings_is_read(words):
    assert options.read(["--kv-cache-dtype=fp8", *words.split()]).tensor_parallel_size == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_vllms_file_of_options_is_read_and_the_command_line_wins(tmp_path, encoding):
    (tmp_path / "a b.yaml").write_bytes(CONFIG.replace("\n", "\r\n").encode(encoding))
    found = options.read(["-tp", "4", "--config=a b.yaml", "--seed", "1"])
    assert (found.tensor_parallel_size, found.host, found.max_model_len) == (4, "0.0.0.0", "4096")
    assert found.served_model_name == ["first", "second"]
    assert found.words == ["--config", str(tmp_path / "a b.yaml"), "-tp", "4", "--seed", "1"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-tp 2 m", "comes before the model"),
        ("m --nnodes 2", "cannot take --nnodes"),
        ("m -r 1", "cannot take --node-rank"),
        ("m -pcp 2", "cannot take --prefill-context-parallel-size"),
        ("m --headless", "cannot take --headless"),
        ("m --distributed-executor-backend ray", "cannot take --distributed-executor-backend"),
        ("m -dp 2", "cannot take --data-parallel-size"),
        ("m -tp two", "'two' is not a number of ranks"),
        ("m -pp", "expected one argument"),
        ("m --gpu-memory-utilization 80", "invalid fraction value"),
        ("m --config missing.yaml", "it is no file"),
        ("m --config broken.yaml", "line 2 is not YAML"),
        ("m --config empty.yaml", "it holds no options"),
        ("./missing", "is neither a folder nor a model's name"),
        ("a/b --revision ../c", "is neither a folder nor a model's name"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, capsys, line, message):
    (tmp_path / "broken.yaml").write_text("a: 1\napi-key: hush-hush: b\n")
    (tmp_path / "empty.yaml").touch()
    assert cli.main(["serve", "--dry-run", *shlex.split(line)]) == 2
    said = capsys.readouterr().err
    assert message in said and said.count("\n") == 2 and "hush" not in said
