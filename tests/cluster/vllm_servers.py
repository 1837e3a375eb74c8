"""Starts `pytorch-mpi serve` on the test hosts, and asks it as a client would."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

from testbed import succeeded
from watching import Log

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VARIABLES = {
    # The hub's address is one of the test hosts, where nothing answers.
    "HF_ENDPOINT": "http://node1:9",
    # All hosts share two cores, on which compiling would take minutes.
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHDYNAMO_DISABLE": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "NO_COLOR": "1",
}
# In float32, the order of a sum does not change which token is likeliest.
OPTIONS = ["--dtype=float32", "--max-model-len=256", "--max-num-seqs=4"]
OPTIONS += ["--max-num-batched-tokens=256", "--kv-cache-memory-bytes=100M"]
# The CPU build's pipeline fails under --enforce-eager.
OPTIONS += ["-cc.mode=1", "-cc.backend=eager"]
READY = "the model is served at"
PATIENCE = 600


def start(host, *options, **variables):
    return Log(host, "serve", MODEL, *options, *OPTIONS, env=VARIABLES | variables)


def await_ready(log, since=0):
    log.await_line(READY, since, PATIENCE)


def post(host, question, tokens, *curl, port=8000, **more):
    body = {"model": MODEL, "messages": [{"role": "user", "content": question}]}
    body |= {"temperature": 0, "max_tokens": tokens, "return_token_ids": True, **more}
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    headers = ["-H", "Content-Type: application/json"]
    return host.run("curl", "-sS", "--fail-with-body", url, *headers, *curl, "-d", json.dumps(body))


def answer(host, question, tokens, *curl, **more):
    done = succeeded(post(host, question, tokens, *curl, **more))
    return json.loads(done.stdout)["choices"][0]["token_ids"]


def answer_in_pieces(host, question, tokens):
    events = succeeded(post(host, question, tokens, stream=True)).stdout.split("\n\n")
    assert events[-2:] == ["data: [DONE]", ""]
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events[:-2]]
    return [each["token_ids"] for each in choices if each.get("token_ids")]


def answer_all_at_once(host, questions, tokens):
    with ThreadPoolExecutor(len(questions)) as pool:
        return list(pool.map(lambda question: answer(host, question, tokens), questions))


def seconds_for(host, tokens, port):
    started = time.monotonic()
    assert len(answer(host, "Tell me a story.", tokens, port=port, ignore_eos=True)) == tokens
    return time.monotonic() - started
