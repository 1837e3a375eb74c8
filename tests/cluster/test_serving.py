"""The real vLLM serves a real model on hosts that share no disk."""

import json
import os
import re
import shlex
import subprocess
import time

import llama
import pytest
import vllm_servers
from test_ports import listeners
from testbed import succeeded, wait_until
from vllm_servers import MODEL, answer
from watching import await_silence, left_running
from working_tree import REPOSITORY

pytestmark = pytest.mark.serving

QUESTIONS = [
    "What is the capital of France?",
    "Write a poem about a cellar.",
    "Why is ice slippery?",
]
TOKENS = 20
IN_ONE_PROCESS = f"""
import json, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({MODEL!r})
model = transformers.AutoModelForCausalLM.from_pretrained({MODEL!r}, dtype=torch.float32)
for question in {QUESTIONS}:
    chat = [dict(role="user", content=question)]
    given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    made = model.generate(**given, do_sample=False, max_new_tokens={TOKENS})
    print(made[0, given["input_ids"].shape[1] :].tolist())
"""
KEY = "a-key-for-the-test"


@pytest.fixture(scope="module")
def expected(vllm_testbed):
    python, offline = vllm_testbed.prefix / "bin/python", {"HF_HUB_OFFLINE": "1"}
    done = succeeded(vllm_testbed.hosts[0].run(python, "-c", IN_ONE_PROCESS, env=offline))
    answers = list(map(json.loads, done.stdout.splitlines()))
    assert len(answers) == len(QUESTIONS) and all(len(set(each)) > 5 for each in answers)
    return answers


@pytest.fixture(scope="module", autouse=True)
def wifi(vllm_testbed):
    """It has the default route, by which vLLM would choose its address."""
    vllm_testbed.add_network("wifi", "10.99.0")
    for number, host in enumerate(vllm_testbed.hosts, start=1):
        host.as_root(f"ip route add default dev wifi{number}")
    yield
    vllm_testbed.remove_network("wifi")


def assert_answers(host, expected):
    assert answer(host, QUESTIONS[0], TOKENS) == expected[0]
    pieces = vllm_servers.answer_in_pieces(host, QUESTIONS[1], TOKENS)
    assert len(pieces) > 1 and [token for piece in pieces for token in piece] == expected[1]
    assert vllm_servers.answer_all_at_once(host, QUESTIONS, TOKENS) == expected


def assert_listens_only_where_it_must(hosts):
    for host in hosts:
        assert {address for _, address, _ in listeners(host)} == {"127.0.0.1", host.address}
    assert [address for _, address, port in listeners(hosts[0]) if port == "8000"] == ["127.0.0.1"]


def ranks_that_called(call, log):
    return set(re.findall(rf"rank (\d): {call} on cpu", str(log)))


def cpu_seconds(host):
    stats = (host.path(f"/proc/{pid}/stat") for pid in host.processes())
    ticks = (each.read_text().rpartition(")")[2].split()[11:13] for each in stats)
    return sum(int(count) for pair in ticks for count in pair) / os.sysconf("SC_CLK_TCK")


def kill_worker(host):
    [worker] = [pid for pid, name in host.processes().items() if name.startswith("VLLM::Worker")]
    host.as_root(f"kill -KILL {worker}")


def shared_memory(hosts):
    return {f"{h.name} {file.name}" for h in hosts for file in h.path("/dev/shm").glob("psm_*")}


def test_the_guide_serves_a_pipeline_on_two_hosts_of_unequal_memory(boards, expected):
    node1, node2, _ = boards.hosts
    guide = (REPOSITORY / "docs/guides/serving.md").read_text()
    serve, curl, *managing = re.findall(r"(?s)```sh\n(.*?)\n```", guide)[:3]
    boards.write("hosts", "node2\nnode1\n")
    variables = vllm_servers.VARIABLES | {"PATH": f"{boards.prefix}/bin:/usr/bin:/bin"}
    variables |= {"PYTORCH_MPI_LOG": "1"}

    def type_in(text):
        return succeeded(node1.run("bash", "-ec", text, env=variables))

    try:
        # Beside vLLM's own processes, that leaves 1 GB and 2 GB for the layers.
        with node1.with_memory(3.2), node2.with_memory(3.6):
            started = type_in(f"{serve} --network=10.77.0.0/24 {shlex.join(vllm_servers.OPTIONS)}")
    finally:
        boards.write("hosts", "node1\nnode2\nnode3\n")
    assert "as a pipeline of 2 stages, since its 9 attention heads do not" in started.stderr
    assert re.findall(r"(node\d): (\d+) of 30", started.stderr) == [
        ("node1", "10"),
        ("node2", "20"),
    ]
    assert re.search(r"node2: \S+SmolLM2-135M-Instruct got \d+ files, 27\d.\d MB", started.stderr)
    assert started.stdout.strip().isdecimal()
    [offered] = re.findall(r"(?m)^  (curl .*)", started.stderr)
    for request in (offered, curl):
        assert json.loads(type_in(request).stdout)["choices"][0]["message"]["content"]
    assert_answers(node1, expected)
    assert_listens_only_where_it_must([node1, node2])
    [worker] = [pid for pid, name in node2.processes().items() if name.startswith("VLLM::Worker")]
    assert b"VLLM_PP_LAYER_PARTITION=10,20\0" in node2.path(f"/proc/{worker}/environ").read_bytes()

    done = type_in(*managing)
    assert re.search(r"chat +running .* node1,node2", done.stdout)
    assert "0" in ranks_that_called("send", done.stdout)
    assert "1" in ranks_that_called("recv", done.stdout)
    assert done.stderr.endswith("(chat) has ended: stopped\n")
    await_silence(boards)


def test_tensor_parallelism_outlasts_idleness_and_a_killed_worker(boards, expected):
    node1, before = boards.hosts[0], shared_memory(boards.hosts)
    timeouts = ["--distributed-timeout-seconds=20", "--cpu-distributed-timeout-seconds=20"]
    options = ["--hostfile=hosts", "--network=10.77.0.0/24", "--max-restarts=1", "-tp", "3"]
    log = vllm_servers.start(node1, *options, *timeouts, PYTORCH_MPI_LOG="1")
    vllm_servers.await_ready(log)
    assert_answers(node1, expected)
    assert ranks_that_called("all_reduce", log) == set("012")
    assert_listens_only_where_it_must(boards.hosts)

    time.sleep(5)
    used = list(map(cpu_seconds, boards.hosts))
    time.sleep(60)
    # A process that spun would take over half of that minute.
    idle = [cpu_seconds(host) - earlier for host, earlier in zip(boards.hosts, used, strict=True)]
    print("seconds of CPU in an idle minute:", idle)
    assert max(idle) < 3
    assert answer(node1, QUESTIONS[2], TOKENS) == expected[2]

    killed_at = time.monotonic()
    kill_worker(boards.hosts[1])
    log.await_line(r"failed with status \d+; restart 1/1", killed_at)
    vllm_servers.await_ready(log, killed_at)
    assert answer(node1, QUESTIONS[0], TOKENS) == expected[0]

    with boards.cut_off(boards.hosts[2]):
        assert log.finish() != 0
        log.await_line("error: node3 stopped answering")
        wait_until(lambda: not left_running(boards), 60)
    assert shared_memory(boards.hosts) == before


def test_a_dead_engine_fails_the_job_and_a_key_stays_secret(boards, expected):
    """With one rank, mpirun has no other that would notice. vLLM itself then exits with 0."""
    node1, node2, _ = boards.hosts
    boards.write("elsewhere", "node2\n")
    refused = vllm_servers.start(node1, "--hostfile=elsewhere", VLLM_API_KEY=KEY)
    assert refused.finish() == 2
    assert "would run on node2 without your VLLM_API_KEY" in str(refused)

    log = vllm_servers.start(node1, "--hostfile=elsewhere", "-xVLLM_API_KEY", VLLM_API_KEY=KEY)
    vllm_servers.await_ready(log)
    log.await_line("Try this on node2 itself")
    assert "401" in vllm_servers.post(node2, QUESTIONS[0], TOKENS).stderr
    assert answer(node2, QUESTIONS[0], TOKENS, "-H", f"Authorization: Bearer {KEY}") == expected[0]
    assert KEY not in f"{boards.processes()} {log}"

    second = vllm_servers.start(node1, "--hostfile=elsewhere")
    assert second.finish() == 1
    assert "node2 cannot listen on port 8000 of 127.0.0.1" in str(second)
    assert "Traceback" not in str(second)

    *_, last = sorted(pid for pid, name in node2.processes().items() if name.startswith("VLLM::"))
    node2.as_root(f"kill -KILL {last}")
    assert log.finish() != 0
    await_silence(boards)


def test_a_configuration_that_leaves_out_transformers_defaults_is_understood(boards):
    """Gemma 3 4B's is like this."""
    node1 = boards.hosts[0]
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34}
    config = {"model_type": "gemma3", "text_config": text, "torch_dtype": "bfloat16"}
    (llama.write(node1.path("gemma")) / "config.json").write_text(json.dumps(config))
    with boards.changing_all(lambda host: host.with_memory(20)):
        done = succeeded(node1.pytorch_mpi("serve", "gemma", "--hostfile=hosts", "--dry-run"))
    assert "since its 8 attention heads do not divide by 3" in done.stderr


def test_the_hub_gives_a_models_size_before_its_weights_are_downloaded(boards, tmp_path):
    """On this machine, since the test hosts reach no hub."""
    command = [boards.prefix / "bin/pytorch-mpi", "serve", MODEL, "--dry-run", "--no-config"]
    command += ["--uds", tmp_path / "s", "--revision=main"]
    variables = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    done = succeeded(subprocess.run(command, env=variables, capture_output=True, text=True))
    assert "30 of 30 layers, 0.27 GB of weights" in done.stderr
    assert [file.name for file in tmp_path.glob("*/snapshots/*/*")] == ["config.json"]
