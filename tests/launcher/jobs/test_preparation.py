"""What the launcher advises before a job starts."""

import shlex
from pathlib import Path

from pytorch_mpi.cluster import hostfile
from pytorch_mpi.findings import sanitize
from pytorch_mpi.jobs import file_checks


def test_the_advice_to_copy_keeps_a_path_whole_and_leaves_keys_alone():
    [host] = hostfile.parse("me@node2 port=2222", "hosts")
    words = shlex.split(file_checks.copy_command(Path("/home/me/my $work/../a b.py"), host))
    assert words[-4:] == ["-e", "ssh -p 2222", "/home/me/a b.py", "me@node2:/"]
    assert "--exclude=.ssh" in words


def test_quoted_output_holds_no_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_not_for_reports")
    output = "bad hf_not_for_reports\n\x1b at https://me:pass@example.org/x"
    assert sanitize(output) == "bad $HF_TOKEN at https://example.org/x"
