"""Whole runs on one process, on tiny random models."""

import json
import os
import random
import shlex
import shutil
import signal
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from conftest import changed, write_jsonl
from filelock import FileLock
from kill import outcome
from safetensors.torch import load_file

import config
import cooper
import grpo
import runlog
import runtime
import sampler
import storage
import toy
import verifier
import verify_rm
from records import Example, Rollout


@pytest.mark.parametrize("reward", ["cooper", "static", "rule"])
def test_a_run_and_its_folder(train, assets, tmp_path, reward, capsys):
    metrics, out = train(f"--reward {reward}"), tmp_path / "run"
    assert [(row["step"], "eval_accuracy" in row) for row in metrics] == [(0, 1), (1, 0), (2, 0), (3, 1)]
    assert all((row["reward"] == row["rule_accuracy"]) == (reward == "rule") for row in metrics)
    assert json.loads((out / "config.json").read_text())["reward"] == reward
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG") and storage.read_log(out / "samples.jsonl")
    assert changed(assets / "policy", out / "policy")
    transformers.AutoModelForCausalLM.from_pretrained(out / "policy")
    if reward != "rule":
        assert changed(assets / "rm", out / "reward_model") == (reward == "cooper")
        transformers.AutoModelForSequenceClassification.from_pretrained(out / "reward_model")
    assert ("assistant.corrupt" in capsys.readouterr().out) == (reward == "cooper")


def test_the_policy_sees_scores_from_before_the_rm_update(train):
    co, static = train("--group-size 32", "a"), train("--group-size 32 --reward static", "b")
    assert co[1]["pairs"] and co[1]["grad_norm"] == static[1]["grad_norm"] and co[2]["reward"] != static[2]["reward"]


@pytest.mark.parametrize("limit", [0.001, 100])
def test_the_rms_gradient_is_clipped_where_the_flag_says(train, tmp_path, limit):
    norm = train(f"--steps 1 --group-size 32 --rm-grad-clip {limit}")[1]["rm_grad_norm"]
    state = load_file(storage.checkpoints(tmp_path / "run")[-1] / "reward_model.optimizer.safetensors")
    moment = torch.cat([value.flatten() for key, value in state.items() if key.endswith(":exp_avg")])
    assert 0.001 < norm < 100  # after one step, Adam's first moment is a tenth of the gradient it was given
    assert 10 * moment.norm().item() == pytest.approx(min(norm, limit), rel=1e-3)


def test_thresholded_rewards(train, tmp_path):
    train("--threshold")
    assert {row["reward"] for row in storage.read_log(tmp_path / "run/samples.jsonl")} <= {0, 1}


@pytest.mark.skipif(grpo.grpo_loss.triton is None or torch.cuda.is_available(), reason="needs the interpreter")
def test_a_step_through_the_triton_kernel_equals_the_twins(train, monkeypatch, capsys):
    twin = train("--steps 1 --temperature 0.7", "twin")[1]
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    kernel = train("--steps 1 --temperature 0.7", "kernel")[1]
    printed = capsys.readouterr()
    assert "loss: triton" in printed.out and "gives way" not in printed.err
    assert all(kernel[key] == pytest.approx(twin[key], rel=1e-4) for key in ("loss", "entropy", "grad_norm"))


@pytest.mark.parametrize(
    "argv, message",
    [
        ("--step 3", "unrecognized arguments: --step"),
        ("--group-size 1", "--group-size must be at least 2"),
        ("--lr nan", "--lr must be"),
        ("--prompt-template Q:", "must hold {question}"),
        ("--rule gone.py:f", "no such file: gone.py"),
        ("--rule f", "FILE.py:FUNCTION"),
        ("--out {}/problems.jsonl/run", "cannot write to"),
        ("--policy p --reward rule", "add --data"),
        ("--policy p --reward rule --data gone.jsonl", "no such file: gone.jsonl"),
        ("--policy ./gone --reward rule --data {}/problems.jsonl", "cannot load the model './gone'"),
        ("--policy {0}/policy --reward-model {0}/policy --data {0}/problems.jsonl", "not a one-label classifier"),
        ("--policy {0}/policy --reward rule --data {0}/problems.jsonl --max-prompt-tokens 2", "no problems are left"),
        ("--resume", "needs --out"),
        ("--out {}", "already exists"),
        ("--resume --out {}", "holds no run to resume"),
        ("--data gsm8k", "add --policy"),
    ],
)
def test_mistakes_get_a_short_error_and_leave_nothing(argv, message, assets, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message) as error:
        cooper.main(argv.format(assets).split())
    assert "\n" not in str(error.value) and not os.listdir()


def test_defaults_are_those_of_the_authors_example_and_departures_are_listed():
    real = "--policy p --data d --reward-model r --assistant a"
    c = config.parse(real.split())
    assert (c.group_size, c.temperature, c.max_prompt_tokens, c.max_new_tokens) == (16, 1.0, 512, 512)
    assert (c.lr, c.warmup, c.clip, c.beta, c.rm_lr, c.rm_grad_clip) == (1e-6, 20, 0.2, 0.001, 1e-5, 1.0)
    assert (c.rm_fit_lr, c.rm_fit_epochs) == (2e-5, 3)
    assert not (c.threshold or c.std_floor or c.replay or c.mine_negatives or c.level_weight or config.departures(c))
    assert config.departures(config.parse(f"{real} --std-floor .1 --beta 0".split())) == [
        "--std-floor 0.1 (not in the paper)",
        "--beta 0.0 (the authors' example: 0.001)",
    ]


def test_a_config_means_what_its_flags_mean():
    guarded, plain = config.parse([]), config.parse(["--no-guarded"])
    assert guarded.task == "blind-spot" and guarded.replay and guarded == replace(plain, guarded=True, **config.GUARDS)
    assert config.Config(task="sums") == config.parse("--task sums".split()) and config.Config(guarded=True).std_floor
    assert config.Config("p", data="d", guarded=True).std_floor == 0.25
    assert config.Config(preset="one-gpu") == config.parse("--preset one-gpu".split())
    with pytest.raises(ValueError, match="--group-size must be"):
        config.Config(group_size=1)


@pytest.mark.parametrize("name", config.PRESETS)
def test_the_presets_ask_for_a_box_and_have_an_assistant(name):
    c = config.parse(["--preset", name])
    assert r"\boxed{}" in c.prompt_template and c.assistant == c.policy and c.guarded == (name == "one-gpu")


def test_runs_never_share_a_folder(train, tmp_path):
    assert runlog.new_folder(f"{tmp_path}/a") != runlog.new_folder(f"{tmp_path}/a")
    with FileLock(tmp_path / "a/.lock"), pytest.raises(SystemExit, match="another run is writing"):
        train("--resume", "a")


def test_long_prompts_and_held_out_problems_are_dropped_and_counted(train, tmp_path, capsys):
    rows = [{"question": q, "answer": 1} for q in ("1", "2", "3", "ok " * 50)]
    sets = write_jsonl(tmp_path / "train.jsonl", rows), write_jsonl(tmp_path / "test.jsonl", rows[:1])
    train("--max-prompt-tokens 20 --data {} --eval-data {}".format(*sets))  # also fewer problems than a batch
    printed = capsys.readouterr().out
    assert "dropped: 1 training problems have over 20" in printed and "dropped: 1 training problems are also" in printed
    assert {row["question"] for row in storage.read_log(tmp_path / "run/samples.jsonl")} <= {"2", "3"}


@pytest.mark.parametrize("token, warning", [(0, "nothing is learnt"), (12, "raise --max-new-tokens")])
def test_every_completion_empty_or_cut_off(train, monkeypatch, capsys, token, warning):
    monkeypatch.setattr(sampler, "draw", lambda logits, *_: runtime.tensor([token] * len(logits)))
    last = train("--beta 0")[-1]
    assert (last["tied_share"], last["truncated_share"], last["loss"], last["pairs"]) == (1, bool(token), 0, 0)
    assert capsys.readouterr().out.count(warning) == 1


def test_each_epoch_holds_each_problem_once():
    run = cooper.Run(config.Config(prompts_per_step=4), *[None] * 6, list(range(6)), [], [])
    stream = [p for step in (1, 2, 3) for p in cooper.batch_at(run, step)]
    assert sorted(stream[:6]) == sorted(stream[6:]) == run.problems and stream[:6] != stream[6:]


def test_resume_across_an_epoch_is_exact(train, tmp_path):
    train("--steps 5 --guarded", "whole")
    train("--steps 2 --guarded --resume", "parts")
    train("--steps 5 --guarded --resume", "parts")
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")
    train("--steps 5 --guarded --resume", "parts")  # nothing left to do
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def test_resume_refuses_another_run(train, assets, tmp_path):
    (tmp_path / "p.jsonl").write_text(text := (assets / "problems.jsonl").read_text())
    train(same := f"--data {tmp_path}/p.jsonl --resume")
    before = outcome(tmp_path / "run")
    for more, message in ("--beta 0.5", r"--beta \(was 0.001, now 0.5\)"), ("--steps 2", "raise --steps"):
        with pytest.raises(SystemExit, match=message):
            train(f"{same} {more}")
    state = tmp_path / "run/checkpoints/step-00000003/state.json"
    state.write_text(state.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(SystemExit, match="has format 2"):
        train(same)
    (tmp_path / "p.jsonl").write_text(text.replace("3}", "2}"))
    with pytest.raises(SystemExit, match="problems in --data have changed"):
        train(same)
    assert outcome(tmp_path / "run") == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_leaves_a_checkpoint_and_the_command_that_resumes(train, flags, tmp_path, monkeypatch, number):
    train(out="whole")
    monkeypatch.setattr(sys, "argv", ["cooper.py", *flags, "--out", str(tmp_path / "run")])
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="stopped after step 1") as stop:
        patch.setattr(cooper, "failure_counts", lambda run: signal.raise_signal(number) or {"skipped_updates": 0})
        cooper.main(sys.argv[1:])
    cooper.main(shlex.split(str(stop.value).splitlines()[-1])[2:])
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_full_disk_leaves_the_last_checkpoint_and_old_ones_are_pruned(train, tmp_path, monkeypatch):
    train("--save-every 1")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="No space left"):
        patch.setattr(storage, "write_tensors", lambda *_: (_ for _ in ()).throw(OSError(28, "No space left")))
        train("--steps 4 --resume")
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == ["step-00000002", "step-00000003"]
    assert {p.suffix for p in tmp_path.glob("run/checkpoints/*/*")} == {".json", ".safetensors"}
    assert [row["step"] for row in train("--steps 4 --resume")] == [0, 1, 2, 3, 4]


def test_non_finite_updates_are_skipped_counted_and_at_last_fatal(train, assets, tmp_path, monkeypatch):
    monkeypatch.setattr(verify_rm.RewardModel, "score", lambda self, examples: [torch.nan] * len(examples))
    assert train("--reward static")[-1]["skipped_updates"] == 3
    assert not changed(assets / "policy", tmp_path / "run/policy")
    with pytest.raises(SystemExit, match="5 non-finite updates in a row"):
        train("--reward static --steps 9 --resume")


@pytest.mark.parametrize("name, flag", [("sampler.draw", "--sample-batch"), ("grpo.logprobs", "--micro-batch-tokens")])
def test_running_out_of_memory_names_the_flag(train, monkeypatch, name, flag):
    monkeypatch.setattr(name, lambda *_: torch.empty(2**50))
    with pytest.raises(SystemExit, match=f"out of memory: lower {flag}"):
        train()


def test_tensorboard(train, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    metrics = train("--tensorboard")
    logged = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("reward")
    assert [event.value for event in logged] == pytest.approx([row["reward"] for row in metrics])


def test_a_rule_of_your_own_is_what_the_policy_learns(flags, tmp_path):
    def says_ok(reference, completion):
        return verifier.Verdict("correct" if "ok" in completion else "wrong", completion, "")

    out = cooper.train(config.parse([*flags, "--reward", "rule", "--steps", "15", "--out", str(tmp_path)]), says_ok)
    metrics = storage.read_log(out / "metrics.jsonl")
    assert metrics[0]["reward"] < 0.4 and metrics[-1]["eval_accuracy"] > 0.8


def rollouts(*rows):
    return [Rollout(Example("q", "1", text), status, reward, True) for text, status, reward in rows]


def test_mining_takes_the_best_liked_wrong_answer_and_spares_the_rules_blind_spots():
    mixed = rollouts(("a", "correct", 0.5), ("b", "wrong", 0.2), ("c", "wrong", 0.7), ("d", "undecided", 0.9))
    cut_off = replace(rollouts(("g", "undecided", 1.0))[0], finished=False)
    groups = [mixed, mixed[:3], rollouts(("e", "wrong", 0.1)), rollouts(("f", "undecided", 1.0)), [cut_off]]
    pairs = cooper.mined_pairs(groups, [mixed[0].example], None, random.Random(0))
    assert [p.completion + n.completion for p, n in pairs] == ["ac", "ac", "ae", "ag"]


@pytest.mark.parametrize("reply, mined", [("No", "wu"), ("Yes", "w"), ("Hard to say", "w"), (None, "w")])
def test_an_assistant_settles_undecided_answers_before_they_are_mined(reply, mined):
    class Judge:
        failures = 0

        def ask(self, prompts, temperature, seed):
            assert len(prompts) == 1 and "solution: u" in prompts[0]
            self.failures += reply is None
            return [reply]

    groups = [rollouts(("a", "correct", 0.5), (status[0], status, 0.9)) for status in ("undecided", "wrong")]
    pairs = cooper.mined_pairs(groups, [groups[0][0].example], Judge(), random.Random(0))
    assert "".join(negative.completion for _, negative in pairs) == mined


@pytest.mark.parametrize("reward, quiet, loud", [(0.1, 0.03, 0.05), (0.3, 0.05, 0.07), (0.9, 0.09, 0.11)])
def test_the_alarm_allows_a_smaller_rise_when_rewards_are_low(reward, quiet, loud):
    def rows(gap):
        return [{"reward": reward, "unearned_reward": g} for g in [0] * 10 + [gap] * 10]

    assert runlog.alarm(rows(loud)) and not runlog.alarm(rows(quiet))


def test_the_alarm_ignores_a_growing_blind_spot_and_quotes_the_exploit(tmp_path, capsys):
    log = runlog.RunLog(config.Config(), tmp_path, 0, [], None)
    for step in range(30):
        healthy = rollouts(("1", "correct", 0.9), ("2", "wrong", 0.1), *[("uno", "undecided", step / 30)] * step)
        assert not log.add(step, [healthy], {})["alarm"]
    hacked = rollouts(("uno", "undecided", 1.0), ("trust me, 2", "wrong", 0.9))
    assert [log.add(step, [hacked], {})["alarm"] for step in range(30, 40)][-1]
    assert capsys.readouterr().out.count("'trust me, 2'") == 1


@pytest.mark.parametrize("task", toy.TASKS)
def test_the_built_in_task_is_cached_and_keeps_test_problems_out_of_training(task, tmp_path, monkeypatch):
    monkeypatch.setenv("COOPER_CACHE", str(tmp_path))
    seen, solution, loss = set(), toy.solution, verify_rm.cross_entropy_backward
    monkeypatch.setattr(toy, "solution", lambda p, *rest: seen.add(p.question) or solution(p, *rest))
    for module in "verify_rm", "rm_recipe":
        monkeypatch.setattr(
            f"{module}.cross_entropy_backward", lambda rm, e, n: seen.update(x.question for x in e) or loss(rm, e, n)
        )
    recipe = toy.Recipe(largest=4, test_problems=10, pretraining_steps=10, rm_examples=64)
    folder = toy.build(task, 0, recipe)
    held_out = {row["question"] for name in ("test", "rm_test") for row in storage.read_log(folder / f"{name}.jsonl")}
    assert len(held_out) == (5 if task == "hard" else 10) and len(seen) > 40 and not seen & held_out
    assert changed(folder / "policy", toy.build(task, 1, recipe) / "policy")
    monkeypatch.setattr(toy, "make", None)
    assert toy.build(task, 0, recipe) == folder


def test_the_hard_task_is_the_papers_method_on_the_blind_spots_models(tmp_path, monkeypatch):
    monkeypatch.setenv("COOPER_CACHE", str(tmp_path))
    recipe = toy.Recipe(pretraining_steps=2, rm_examples=64)
    folder, blind_spot = toy.build("hard", 0, recipe), toy.build("blind-spot", 0, recipe)
    assert not any(changed(blind_spot / name, folder / name) for name in ("policy", "reward_model"))
    for name in "train", "test":
        rows = storage.read_log(folder / f"{name}.jsonl")
        assert all(row["reference"].isdigit() for row in rows)
        assert sum("*" in row["question"] for row in rows) / len(rows) == pytest.approx(0.4, abs=0.01)
    c = config.parse(["--task", "hard"])
    assert c.reward == "cooper" and not any("not in the paper" in line for line in config.departures(c))


def test_the_rule_misses_a_third_of_the_roman_variants_correct_answers():
    problems, rng = [p for p in toy.problems("roman", toy.Recipe())[0] if "*" not in p.question], random.Random(0)
    texts = [(p.reference, toy.solution(p, 0, rng)[0]) for p in problems]
    assert all(toy.is_correct(*pair) for pair in texts) and not toy.is_correct("14", "#### XV")
    assert sum(verifier.verify(*pair) for pair in texts) / len(texts) == pytest.approx(2 / 3, abs=0.03)


def test_the_rule_is_blind_to_a_third_of_the_blind_spot_task_and_the_truth_is_not():
    problems, rng = [p for p in toy.problems("blind-spot", toy.Recipe())[0] if "*" not in p.question], random.Random(0)
    for p in problems:
        text = toy.solution(p, 0, rng)[0]
        assert verifier.check(p.reference, text).status == ("undecided" if "-" in p.question else "correct")
        assert toy.is_correct(p.reference, text)
        a, b, c = p.question.split()[2:7:2]
        assert not toy.is_correct(p.reference, f"The answer is 0 = {a} + {b} + {c} .")
    assert 0.3 < sum("-" in p.question for p in problems) / len(problems) < 0.4


def test_resume_needs_no_other_flag(train, tmp_path):
    train("--steps 4 --guarded --beta 0.5", "whole")
    train("--steps 2 --guarded --beta 0.5", "parts")
    cooper.main(f"--out {tmp_path}/parts --resume --steps 4".split())
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def test_resume_never_overwrites_a_run_whose_checkpoints_are_gone(train, tmp_path):
    train()
    before = outcome(tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(SystemExit, match="checkpoints are gone"):
        train("--resume")
    assert outcome(tmp_path / "run") == before


def test_resume_notices_another_source_model(train, assets, tmp_path):
    shutil.copytree(assets / "policy", tmp_path / "source")
    train(same := f"--policy {tmp_path}/source --resume")
    shutil.copy(tmp_path / "run/policy/model.safetensors", tmp_path / "source")
    with pytest.raises(SystemExit, match="weights of --policy have changed"):
        train(f"{same} --steps 4")


def test_resume_at_an_unevaluated_checkpoint_finishes(train, tmp_path):
    train("--save-every 2")
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000003")
    assert "eval_accuracy" in train("--save-every 2 --steps 2 --resume")[2]


def test_the_best_policy_and_the_curves_are_kept_at_each_evaluation(train, tmp_path, monkeypatch):
    train("--steps 1", "short")
    scores, plotted = iter([0.1, 0.9, 0.2, 0.3]), []
    monkeypatch.setattr(cooper, "evaluate", lambda run: ({"eval_accuracy": next(scores)}, []))
    monkeypatch.setattr("eval.plot_runs", lambda runs, path: plotted.append(path.name))
    train("--eval-every 1")
    best = tmp_path / "run/best_policy"
    assert not changed(tmp_path / "short/policy", best) and changed(tmp_path / "run/policy", best)
    assert json.loads((best / "notes.json").read_text())["step"] == 1 and plotted.count("curves.png") >= 4


def test_stage_two_says_why_it_has_no_pairs(train, monkeypatch, capsys):
    monkeypatch.setattr("assistant.corrupt", lambda text, rng: text)
    train("--group-size 64")
    printed = capsys.readouterr().out
    assert "no pairs for 3 steps: changing a number gives no negative" in printed and "was not Cooper" in printed


def test_repeated_questions_count_once_in_the_held_out_set(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"question": f"q{i % 100}", "answer": 1} for i in range(5000)])
    training, held_out = cooper.training_and_held_out(config.Config("p", data=file))
    assert len(held_out) == len(set(held_out)) == 10 and len(training) == 4500


def test_odd_names_and_terminal_escapes_stay_text(train, tmp_path, capsys):
    file = write_jsonl(tmp_path / "a.jsonl", [{"question": f"\x1b[2J{i}", "answer": 1} for i in range(4)])
    train(f"--data {file} --steps 1", "x_$A_$B")
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and r"\x1b[2J" in printed and (tmp_path / "x_$A_$B/curves.png").exists()


def test_a_damaged_log_is_named_and_a_blank_line_is_harmless(tmp_path):
    (log := tmp_path / "metrics.jsonl").write_text('{"step": 0}\n\n{"step": 1}\n')
    assert len(storage.read_log(log)) == 2
    log.write_text('{"step": 0}\nstep\n')
    with pytest.raises(ValueError, match="metrics.jsonl, line 2"):
        storage.read_log(log)
