"""Real processes under torchrun, on gloo."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from conftest import ROOT, command, outcome, run, write_jsonl
from safetensors.torch import load_file
from worker import work

import cooper
from cooper_rl import storage
from cooper_rl.reward_model import commands

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason='run these with CUDA_VISIBLE_DEVICES=""')


@pytest.mark.slow
def test_two_ranks_get_the_gradients_of_one_and_stay_identical(tmp_path):
    run("tests/worker.py", tmp_path, processes=2)
    one, (first, second) = work(), (torch.load(tmp_path / f"rank{i}.pt") for i in (0, 1))
    for name in "policy", "rm":
        assert len(first[name]) == 2
        for ours, expected in zip(first[name], one[name], strict=True):
            assert (ours - expected).norm() < 1e-3 * expected.norm()
    assert torch.equal(first["weights"], second["weights"])
    assert first["counts"] == second["counts"] == {"updates": 2, "skipped": 1, "skipped_in_a_row": 1}
    assert 0 < first["shard"] < one["shard"] == first["shard"] + second["shard"]


def workers_of(pid):
    """torchrun puts its workers in sessions of their own, so a signal to its group misses them."""
    return list(map(int, subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split()))


def wait_for_step(out, step):
    deadline = time.monotonic() + 300
    while len(storage.read_log(out / "metrics.jsonl")) <= step:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_sigterm_a_dead_rank_and_more_steps_change_nothing(flags, tmp_path):
    flags = ["cooper.py", *flags, "--prompts-per-step", "3", "--resume", "--steps", "60", "--save-every", "7"]
    printed = run(*flags, "--out", tmp_path / "whole", processes=2)
    assert printed.count("held-out accuracy") == 1

    out = tmp_path / "parts"
    argv = command("--max-restarts=1", *flags, "--out", out, "--steps", "50", processes=2)
    with subprocess.Popen(argv, cwd=ROOT, stderr=subprocess.PIPE, text=True) as agent:
        wait_for_step(out, 9)
        os.kill(workers_of(agent.pid)[1], signal.SIGKILL)  # torchrun restarts both
        wait_for_step(out, 25)
        agent.terminate()
        assert "Continue with:\n  torchrun --nproc-per-node 2 cooper.py" in agent.communicate()[1]
    run(*flags, "--out", out, processes=2)
    assert outcome(out) == outcome(tmp_path / "whole")

    cooper.main([*flags[1:], "--out", str(out), "--steps", "61"])  # and on from there on one process
    state = load_file(out / "checkpoints/step-00000061/policy.optimizer.safetensors")
    assert {value.item() for name, value in state.items() if name.endswith(":step")} == {61}


def test_two_nodes_train_and_fail_together(flags, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port} --node-rank".split()
    job = ["cooper.py", *flags, "--prompts-per-step", "1", "--steps", "100000", "--out", tmp_path]  # one rank idles
    agents = [subprocess.Popen([sys.executable, *launch, str(node), *job], cwd=ROOT) for node in (0, 1)]
    try:
        wait_for_step(tmp_path, 3)
        os.kill(workers_of(agents[1].pid)[0], signal.SIGKILL)
        assert all(agent.wait(timeout=60) != 0 for agent in agents)
    finally:
        for agent in agents:
            agent.terminate()


def test_ranks_share_the_data_order_and_sample_differently(flags, tmp_path):
    script = tmp_path / "spy.py"
    script.write_text(
        "import sys, pathlib, cooper, grpo\n"
        "from cooper_rl import runtime, storage\n"
        "def spy(run, problems, rng, step=cooper.cooper_step):\n"
        "    (same,) = grpo.rollout(run.policy, ['1'], 8, grpo.Sampling(2), rng.getrandbits(63))\n"
        "    row = {'batch': [p.question for p in problems], 'same': same.texts}\n"
        "    storage.append_log(pathlib.Path(__file__).with_name(f'{runtime.rank()}.jsonl'), [row])\n"
        "    return step(run, problems, rng)\n"
        "cooper.cooper_step = spy\n"
        "cooper.main(sys.argv[1:])\n"
    )
    run(script, *flags, "--prompts-per-step", 9, "--out", tmp_path / "run", processes=2, env={"PYTHONPATH": str(ROOT)})
    for a, b in zip(*(storage.read_log(tmp_path / f"{rank}.jsonl") for rank in (0, 1)), strict=True):
        assert len(set(a["batch"] + b["batch"])) == 9 and a["same"] != b["same"]


def test_a_finished_run_frees_its_process_group(flags, tmp_path):
    """While the group lives so do gloo's threads, which now and then abort a process as it exits."""
    script = tmp_path / "spy.py"
    script.write_text(
        "import sys, weakref, cooper, torch\n"
        "from cooper_rl import runtime\n"
        "runtime.start_processes()\n"
        "group = weakref.ref(torch.distributed.group.WORLD)\n"
        "cooper.main(sys.argv[1:])\n"
        "assert group() is None\n"
    )
    (tmp_path / "rule.py").write_text("f = lambda reference, completion: reference == completion")  # no pickle of it
    more = "--rule", f"{tmp_path}/rule.py:f", "--out", tmp_path / "run"
    run(script, *flags, *more, processes=2, env={"PYTHONPATH": str(ROOT)})


@pytest.mark.slow
def test_rm_training_and_evaluation_under_torchrun(assets, tmp_path):
    rows = [{"question": "ok " * i + "?", "answer": 1, "completion": f"{i % 2}", "label": i % 2} for i in range(12)]
    train = f"train --data {write_jsonl(tmp_path / 'a.jsonl', rows)} --model {assets}/policy --batch-size 5".split()
    run("verify_rm.py", *train, "--lr", "1e-3", "--out", tmp_path / "two", processes=2)
    commands.main([*train, "--lr", "1e-3", "--out", str(tmp_path / "one")])
    weights = [load_file(Path(tmp_path, name, "model.safetensors")) for name in ("one", "two")]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)

    given = f"policy --policy {assets}/policy --data {assets}/problems.jsonl --max-new-tokens 2 --limit 5".split()
    assert run("eval.py", *given, "--out", tmp_path / "e.jsonl", processes=2).count("pass@8") == 1
    asked = [row["question"] for row in storage.read_log(assets / "problems.jsonl")[:5] for _ in range(8)]
    assert [row["question"] for row in storage.read_log(tmp_path / "e.jsonl")] == asked
