"""An `LLM` that starts its own ranks."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from helpers.checkpoints import CHECKPOINT, IDS
from helpers.oracles import assert_close
from serving import ENVIRONMENT, SMALL, SMALL_OPTIONS, until

from minidsv4 import LLM, RequestError, SamplingParams, StartupError
from minidsv4.model.loading.sources import SafetensorsFolder

EXACT = dict(device="cpu", kv_cache_dtype="float32", kv_cache_tokens=1024, speculative="off")
GREEDY = SamplingParams(temperature=0, max_tokens=2, return_logits=True)


def ranks():
    children = psutil.Process().children()
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return {child.environ()["RANK"]: child for child in alive if "RANK" in child.environ()}


def callers_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), handlers, sys.excepthook, torch.distributed.is_initialized()


def test_two_ranks_do_what_one_does_until_one_dies():
    state = callers_state()
    with ThreadPoolExecutor(1) as pool:  # The ranks outlive the thread that made the LLM.
        cache = dict(expert_cache_gib=3e-4)  # Each rank caches a few of its own experts.
        starting = pool.submit(LLM, CHECKPOINT, tensor_parallel_size=2, **cache, **EXACT)
        one = LLM(CHECKPOINT, **EXACT)
    two = starting.result()

    def assert_alike(params=GREEDY):
        (actual,), (expected,) = (llm.generate(IDS[:8], params) for llm in (two, one))
        assert actual == expected
        assert_close(actual.logits, expected.logits)
        return actual, expected

    wanted = dict(return_logits=True, return_hidden_states=[1], return_routed_experts=True)
    actual, expected = assert_alike(SamplingParams(seed=1, grammar='start: "yes"', **wanted))
    assert_close(actual.hidden_states[1], expected.hidden_states[1])
    assert torch.equal(actual.routed_experts, expected.routed_experts)

    for wrong in (dict(grammar="start: ("), dict(return_hidden_states=[99])):
        with pytest.raises(RequestError):
            two.generate(["a", "b"], [GREEDY, SamplingParams(**wrong)])
    next(two.stream("a", GREEDY))
    main_thread = threading.main_thread().ident
    threading.Timer(0.2, signal.pthread_kill, [main_thread, signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        two.generate("a", SamplingParams(max_tokens=500, ignore_eos=True))
    before, _ = assert_alike()

    tensors = dict(SafetensorsFolder(CHECKPOINT))
    last_expert = max(name for name in tensors if name.startswith("layers.0.ffn.experts."))
    with pytest.raises(StartupError, match="lacks the tensor"):
        two.load_weights({name: x for name, x in tensors.items() if name != last_expert})
    for llm in (one, two):
        llm.load_weights(tensors | {"head.weight": tensors["head.weight"].flip(0)})
    after, _ = assert_alike()
    assert after.token_ids != before.token_ids
    assert callers_state() == state

    ranks()["1"].kill()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="rank 1 has died"):
            two.generate("a")
    assert not ranks()


def test_a_rank_that_dies_during_start_up_ends_it():
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(LLM, SMALL, tensor_parallel_size=2, **SMALL_OPTIONS)
        until(lambda: ranks().get("1")).kill()
        with pytest.raises(StartupError, match="rank 1 has died"):
            starting.result()
    assert not ranks()


def test_a_script_needs_no_guard_and_its_ranks_end_quietly_with_the_llm(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""
import psutil, subprocess, time
from minidsv4 import LLM
# A busy machine may pause this process between one rank's end and the next's.
kill = subprocess.Popen.kill
subprocess.Popen.kill = lambda process: (kill(process), time.sleep(0.5))
llm = LLM({str(SMALL)!r}, tensor_parallel_size=2, **{SMALL_OPTIONS!r})
print(len(llm.generate("a")), len(psutil.Process().children()))
del llm
print(len(psutil.Process().children()))
""")
    done = subprocess.run([sys.executable, script], env=ENVIRONMENT, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()[-3:]) == (0, ["1", "2", "0"]), done.stderr
    assert "Traceback" not in done.stderr and "is gone" not in done.stderr
