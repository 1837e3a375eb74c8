"""import-linter checks the package's layers, and this its folders."""

from collections import Counter
from pathlib import Path

import pytorch_mpi


def test_no_folder_has_more_than_sixteen_modules():
    counts = Counter(path.parent for path in Path(pytorch_mpi.__file__).parent.rglob("*.py"))
    assert len(counts) > 1
    assert {folder: count for folder, count in counts.items() if count > 16} == {}
