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
from conftest import changed, make_model, make_tokenizer, outcome, tensor, write_jsonl
from filelock import FileLock
from safetensors.torch import load_file

import cooper
import grpo
import verifier
import verify_rm
from cooper_rl import cli, config, storage
from cooper_rl import extensions as guards
from cooper_rl.report import metrics
from cooper_rl.rules import Rollout
from cooper_rl.run import inputs, prepare
from cooper_rl.run import log as runlog
from cooper_rl.run import resume as folder
from verify_rm import Example


@pytest.mark.parametrize("reward", ["cooper", "static", "rule"])
@pytest.mark.curves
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
        ("--policy {0}/policy --reward rule --data {0}/problems.jsonl --max-prompt-tokens 2", "none are left"),
        ("--resume", "needs --out"),
        ("--task sums", "--task must be one of hard, blind-spot"),
        ("--rewrite-prompt spoil", "must hold {completion}"),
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


def test_with_no_flag_it_is_the_papers_method_on_the_hard_task():
    c = config.parse([])
    assert (c.task, c.reward) == ("hard", "cooper") and not any("not in the paper" in x for x in config.departures(c))
    assert config.parse("--task blind-spot --no-guarded".split()) == replace(c, task="blind-spot")
    assert config.parse("--task blind-spot".split()).replay


@pytest.mark.parametrize("settings", [{"group_size": 1}, {"guarded": True}, {"preset": "paper"}])
def test_a_config_that_would_not_mean_what_it_says_is_refused(settings):
    with pytest.raises(ValueError, match="--group-size must be|config.parse"):
        config.Config(**settings)


@pytest.mark.parametrize("argv, rate", [("", "0.00015"), ("--preset paper", "1e-06"), ("--policy p --lora 4", "1e-05")])
def test_help_is_grouped_and_shows_the_defaults_that_the_run_would_use(argv, rate, capsys):
    with pytest.raises(SystemExit):
        config.parse([*argv.split(), "--help"])
    stage_1 = " ".join(capsys.readouterr().out.split()).partition("stage 1: policy")[2].partition("stage 2: reward")[0]
    assert f"the policy's learning rate (default: {rate})" in stage_1 and "--rm-lr" not in stage_1


def test_a_run_begins_with_a_problem_as_the_policy_sees_it(train, tmp_path, capsys):
    rows = [{"story": "ok " * i, "question": "1 ?", "answer": 1, "source": "x"} for i in range(1, 5)]
    train(f"--data {write_jsonl(tmp_path / 'a.jsonl', rows)} --prompt-template 'What {{question}}' --steps 1")
    printed = capsys.readouterr()
    assert "sees it:\n  <bos> What ok 1 ?\nits reference: 1" in printed.out and "unused are 'source'" in printed.err


def test_thinking_can_be_turned_off(set_up, tmp_path):
    template = "{{ messages[0].content }}{% if enable_thinking is false %} ok{% endif %}"
    storage.export(make_model(), make_tokenizer(chat_template=template), tmp_path / "thinker")
    lms = [set_up(f"--policy {tmp_path}/thinker --{flag}", flag).policy for flag in ("thinking", "no-thinking")]
    assert [lm.spell(lm.encode("1")) for lm in lms] == ["1", "1 ok"]


@pytest.mark.parametrize("name", config.PRESETS)
def test_the_presets_ask_for_a_box_and_have_an_assistant(name):
    c = config.parse(["--preset", name])
    assert r"\boxed{}" in c.prompt_template and c.assistant == c.policy and c.guarded == (name == "one-gpu")


def test_runs_never_share_a_folder(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({folder.make(config.Config()) for _ in range(3)}) == 3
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
    monkeypatch.setattr(grpo, "draw", lambda logits, *_: tensor([token] * len(logits)))
    last = train("--beta 0")[-1]
    assert (last["tied_share"], last["truncated_share"], last["loss"], last["pairs"]) == (1, bool(token), 0, 0)
    assert capsys.readouterr().out.count(warning) == 1


def test_each_epoch_holds_each_problem_once():
    run = prepare.Run(config.Config(prompts_per_step=4), *[None] * 6, list(range(6)), [], [])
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
        patch.setattr(
            prepare.Run, "health", lambda run, real=prepare.Run.health: signal.raise_signal(number) or real(run)
        )
        cooper.main(sys.argv[1:])
    printed = shlex.split(str(stop.value).splitlines()[-1])
    cooper.main(printed[printed.index("--policy") :])
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_full_disk_leaves_the_last_checkpoint_and_old_ones_are_pruned(train, tmp_path, monkeypatch):
    train("--save-every 1")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="No space left"):
        patch.setattr(storage, "save_file", lambda *_: (_ for _ in ()).throw(OSError(28, "No space left")))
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


@pytest.mark.parametrize(
    "name, flag", [("grpo.draw", "--sample-batch"), ("grpo.LanguageModel.loss", "--micro-batch-tokens")]
)
def test_running_out_of_memory_names_the_flag(train, monkeypatch, name, flag):
    monkeypatch.setattr(name, lambda *_: torch.empty(2**50))
    with pytest.raises(SystemExit, match=f"out of memory: lower {flag}"):
        train()


@pytest.mark.parametrize("name", ["grpo.rollout", "grpo.update_policy"])
def test_a_run_that_dies_of_memory_keeps_its_finished_steps(train, tmp_path, monkeypatch, name):
    real = getattr(grpo, name.removeprefix("grpo."))

    def hungry(*arguments, **named):
        if len(storage.read_log(tmp_path / "run/metrics.jsonl")) == 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(*arguments, **named)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="(?s)out of memory.*Continue with"):
        patch.setattr(name, hungry)
        train()
    assert storage.checkpoints(tmp_path / "run")[-1].name == "step-00000002"
    train("--resume")
    train(out="whole")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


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
    return [Rollout(Example("q", "1", text), status, reward) for text, status, reward in rows]


def test_mining_takes_the_best_liked_wrong_answer_and_spares_the_rules_blind_spots():
    mixed = rollouts(("a", "correct", 0.5), ("b", "wrong", 0.2), ("c", "wrong", 0.7), ("d", "undecided", 0.9))
    cut_off = Rollout(Example("q", "1", "g", finished=False), "undecided", 1.0)
    groups = [mixed, mixed[:3], rollouts(("e", "wrong", 0.1)), rollouts(("f", "undecided", 1.0)), [cut_off]]
    pairs = guards.mined_pairs(groups, [mixed[0].example], None, random.Random(0))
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
    pairs = guards.mined_pairs(groups, [groups[0][0].example], Judge(), random.Random(0))
    assert "".join(negative.completion for _, negative in pairs) == mined


@pytest.mark.parametrize("reward, quiet, loud", [(0.1, 0.03, 0.05), (0.3, 0.05, 0.07), (0.9, 0.09, 0.11)])
def test_the_alarm_allows_a_smaller_rise_when_rewards_are_low(reward, quiet, loud):
    def rows(gap):
        return [{"reward": reward, "unearned_reward": g} for g in [0] * 10 + [gap] * 10]

    assert metrics.alarm(rows(loud)) and not metrics.alarm(rows(quiet))


def test_the_alarm_ignores_a_growing_blind_spot_and_quotes_the_exploit(tmp_path, capsys):
    log = runlog.RunLog(config.Config(), tmp_path, {})
    for step in range(30):
        healthy = rollouts(("1", "correct", 0.9), ("2", "wrong", 0.1), *[("uno", "undecided", step / 30)] * step)
        assert not log.add(step, metrics.Step([healthy]))["alarm"]
    hacked = rollouts(("uno", "undecided", 1.0), ("trust me, 2", "wrong", 0.9))
    assert [log.add(step, metrics.Step([hacked]))["alarm"] for step in range(30, 40)][-1]
    assert capsys.readouterr().out.count("'trust me, 2'") == 1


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
    monkeypatch.setattr(metrics, "of_held_out", lambda *_: {"eval_accuracy": next(scores)})
    monkeypatch.setattr("cooper_rl.report.plots.draw", lambda runs, path: plotted.append(path.name))
    train("--eval-every 1")
    best = tmp_path / "run/best_policy"
    assert not changed(tmp_path / "short/policy", best) and changed(tmp_path / "run/policy", best)
    assert json.loads((best / "notes.json").read_text())["step"] == 1 and plotted.count("curves.png") >= 4


def test_stage_two_says_why_it_has_no_pairs(train, monkeypatch, capsys):
    monkeypatch.setattr("cooper_rl.assistant.rewrites.corrupt", lambda text, rng: text)
    train("--group-size 64")
    printed = capsys.readouterr().out
    assert "no pairs for 3 steps: changing a number gives no negative" in printed and "was not Cooper" in printed


def test_repeated_questions_count_once_in_the_held_out_set(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"question": f"q{i % 100}", "answer": 1} for i in range(5000)])
    training, held_out, *_ = inputs.read(config.Config("p", data=file), verifier.check, verifier.check).values()
    assert len(held_out) == len(set(held_out)) == 10 and len(training) == 4500


@pytest.mark.curves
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


@pytest.mark.parametrize(
    "argv, ending",
    [
        ("", " --reward static"),
        ("--task blind-spot --seed 3", " --reward static --no-guarded --task blind-spot --seed 3"),
        ("--reward static --seed 3", "cooper.py --seed 3"),
    ],
)
def test_a_built_in_task_ends_with_the_command_for_the_other_arm(argv, ending, monkeypatch, capsys):
    monkeypatch.setattr(cooper, "train", lambda c: None)
    monkeypatch.setattr(cli, "started_as", lambda: ["cooper.py"])
    cooper.main(argv.split())
    assert capsys.readouterr().out.endswith(ending + "\n")
