"""--tag-output."""

import pytest

from pytorch_mpi.cli.terminal import Terminal
from pytorch_mpi.jobs.printing import Chunk


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ([(0, b"a\n\nb\r\n"), (None, b"c\n")], b"[0] a\n[0] \n[0] b\r\nc\n"),
        ([(1, b"(Pdb) "), (1, b"3\n")], b"[1] (Pdb) 3\n"),
        ([(1, b"a"), (0, b"b\n"), (1, b"c\n")], b"[1] a\n[0] b\n[1] c\n"),
        ([(0, b"\r1%"), (0, b"\r2%\n")], b"\r[0] 1%\r[0] 2%\n"),
    ],
    ids=["lines", "prompt", "interrupted", "progress bar"],
)
def test_each_line_has_one_ranks_tag(capfdbinary, chunks, expected):
    terminal = Terminal(is_tagged=True)
    for rank, data in chunks:
        terminal.write(Chunk(rank, 1, data))
    assert capfdbinary.readouterr().out == expected
