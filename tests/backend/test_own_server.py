"""The small server in docs/guides/serving.md."""

import re
import subprocess
import sys
import time

import jobs
import pytest

pytestmark = pytest.mark.extended


@pytest.mark.parametrize("has_own_group", [True, False])
def test_it_answers_after_idling_for_longer_than_its_time_out(tmp_path, has_own_group):
    guide = (jobs.HERE.parents[1] / "docs/guides/serving.md").read_text()
    [source] = re.findall(r"(?s)```python\n(.*?)```", guide)
    # Shortened only once both ranks have started.
    shorter = "dist.group.WORLD._get_backend(torch.device('cpu'))._set_default_timeout"
    source = source.replace("while True:", f"{shorter}(timedelta(seconds=3))\nwhile True:")
    if not has_own_group:
        source = source.replace(", group=waiting", "")
    (tmp_path / "server.py").write_text(source)
    command = [*jobs.mpirun(2), sys.executable, tmp_path / "server.py"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    server = subprocess.Popen(command, env=jobs.environment(), text=True, **pipes)
    try:
        print(1, file=server.stdin, flush=True)
        assert server.stdout.readline() == "2.0\n"
        time.sleep(7)
        answer, errors = server.communicate("4\n", timeout=jobs.PATIENCE)
    finally:
        jobs.stop(server)
    if has_own_group:
        assert (answer, server.returncode) == ("8.0\n", 0)
    else:
        assert answer == "" and "timed out after 3 s" in errors
