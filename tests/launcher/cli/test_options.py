"""Options that cannot work."""

import pytest

from pytorch_mpi import cli


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --min-hosts 2 true", "--min-hosts is 2, and the job has only 1"),
        ("run --report-json absent/r.json true", "cannot write the report"),
        ("sync", "Name a file: pytorch-mpi sync --hostfile FILE"),
    ],
)
def test_wrong_options_are_refused_before_anything_starts(capsys, words, message):
    assert cli.main(words.split()) == 2
    assert message in capsys.readouterr().err
