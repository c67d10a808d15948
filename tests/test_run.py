"""Preparing, checking, logging and resuming a run. Nothing changes in silence, and nothing finished is lost."""

import functools
import itertools
import json
import os
import random
import re
import shlex
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest
import torch
from conftest import (
    ROOT,
    Says,
    changed,
    contents,
    interrupt,
    make_lm,
    make_model,
    make_tokenizer,
    outcome,
    run,
    with_no_rm,
    write_jsonl,
)
from filelock import FileLock

import cooper
import grpo
import verifier
import verify_rm
from cooper_rl import assistant, config, data, models, rules, runtime, storage
from cooper_rl.assistant import judging
from cooper_rl.data import splits
from cooper_rl.report import metrics
from cooper_rl.reward_model import commands, recipe
from cooper_rl.run import inputs, preflight, prepare, provenance, resume, validation
from cooper_rl.run.state import Run


def test_a_run_begins_with_a_problem_as_the_policy_sees_it(train, tmp_path, capsys):
    rows = [{"story": "ok " * i, "question": "1 ?", "answer": 1, "source": "x"} for i in range(1, 5)]
    story = "--columns 'question={story} {question}'"
    train(f"--data {write_jsonl(tmp_path / 'a.jsonl', rows)} --prompt-template 'What {{question}}' --steps 1 {story}")
    printed = capsys.readouterr()
    assert (
        re.search("sees it:\n  <bos> What (ok )+1 \\?\nits reference: 1", printed.out)
        and "unused are 'source'" in printed.err
    )


def test_thinking_can_be_turned_off(set_up, tmp_path):
    template = "{{ messages[0].content }}{% if enable_thinking is false %} ok{% endif %}"
    storage.export(make_model(), make_tokenizer(chat_template=template), tmp_path / "thinker")
    lms = [set_up(f"--policy {tmp_path}/thinker --{flag}", flag).policy for flag in ("thinking", "no-thinking")]
    assert [lm.decode_raw(lm.encode("1")) for lm in lms] == ["1", "1 ok"]


def test_runs_never_share_a_folder(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({resume.make_folder(config.Config()) for _ in range(3)}) == 3
    with FileLock(tmp_path / "a/.lock"), pytest.raises(SystemExit, match="another run is writing"):
        train("--resume", "a")


def test_long_prompts_and_held_out_problems_are_dropped_and_counted(train, tmp_path, capsys):
    rows = [{"question": q, "answer": 1} for q in ("1", "2", "3", "ok " * 50)]
    sets = write_jsonl(tmp_path / "train.jsonl", rows), write_jsonl(tmp_path / "test.jsonl", rows[:1])
    train("--max-prompt-tokens 20 --data {} --eval-data {}".format(*sets))  # also fewer problems than a batch
    printed = capsys.readouterr().out
    assert (
        "dropped: 1 training problems have over 20" in printed
        and "dropped: 1 problems of --data are held out" in printed
    )
    assert {row["question"] for row in storage.read_log(tmp_path / "run/samples.jsonl")} <= {"2", "3"}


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
@pytest.mark.usefixtures("any_negatives")
def test_a_signal_leaves_a_checkpoint_and_the_command_that_resumes(train, flags, tmp_path, monkeypatch, number):
    train(out="whole")
    monkeypatch.setattr(sys, "argv", ["cooper.py", *flags, "--out", str(tmp_path / "run")])
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="stopped after step 1") as stop:
        patch.setattr(Run, "health", lambda run, real=Run.health: signal.raise_signal(number) or real(run))
        cooper.main(sys.argv[1:])
    printed = shlex.split(str(stop.value).splitlines()[-1])
    cooper.main(printed[printed.index("--out") :])
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_non_finite_updates_are_skipped_counted_and_at_last_fatal(train, assets, tmp_path, monkeypatch):
    monkeypatch.setattr(verify_rm.RewardModel, "score", lambda self, examples: [torch.nan] * len(examples))
    assert train("--reward static")[-1]["skipped_updates"] == 3
    assert not changed(assets / "policy", tmp_path / "run/policy")
    with pytest.raises(SystemExit, match="5 non-finite updates in a row"):
        train("--reward static --steps 9 --resume")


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


def test_repeated_questions_count_once_in_the_held_out_set(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"question": f"q{i % 100}", "answer": 1} for i in range(5000)])
    training, held_out, *_ = inputs.read(config.Config("p", data=file), {}, rules.MATHS, rules.MATHS).values()
    assert 4 < len(held_out) == len(set(held_out)) < 20 and len(training) == 5000 - 50 * len(held_out)


RULE = "def f(reference, completion):\n    return completion == reference\n"


LABELLED = [{"question": "ok " * i, "answer": 1, "completion": f"{i % 2}", "label": i % 2} for i in range(1, 30)]


@pytest.mark.parametrize("flag", ["rule", "eval-rule", "rm-data", "rm-eval-data", "eval-data"])
def test_an_edited_input_is_refused_by_name_until_it_is_allowed(train, tmp_path, flag):
    file = tmp_path / ("rule.py" if "rule" in flag else "a.jsonl")
    file.write_text(RULE) if "rule" in flag else write_jsonl(file, LABELLED)
    same = f"--{flag} {file}{':f' * ('rule' in flag)} --resume" + " --replay 2" * (flag == "rm-data")
    train(f"{same} --steps 1")
    before = contents(tmp_path / "run")
    file.write_text(file.read_text().replace("==", "!=").replace('"answer": 1', '"answer": 0'))
    with pytest.raises(SystemExit, match=f"--{flag} ha.*--allow-changed") as error:
        train(same)
    assert contents(tmp_path / "run") == before
    assert len(train(same + str(error.value).rpartition("add")[2])) == 4


def test_a_run_that_a_program_gave_its_rule_does_not_resume_under_the_maths_rule(flags, tmp_path):
    cooper.train(config.parse([*flags, "--out", str(tmp_path)]), lambda reference, completion: "ok" in completion)
    with pytest.raises(SystemExit, match="--rule"):
        cooper.main(f"--out {tmp_path} --resume --steps 4".split())


def test_a_resumed_run_never_trains_its_frozen_rm_again(flags, tmp_path):
    given = f"--reward static --rm-data {write_jsonl(tmp_path / 'a.jsonl', LABELLED)} --out {tmp_path}/run"
    cooper.main([*flags[:2], *flags[4:], *given.split()])
    shutil.rmtree(tmp_path / "run/rm_recipe")
    with pytest.raises(SystemExit, match="rm_recipe is gone"):
        cooper.main(f"--out {tmp_path}/run --resume --steps 4".split())


def test_a_rule_is_told_by_what_it_does(flags, tmp_path, capsys):
    def says(word, reference, completion):
        return word in completion

    def train(rule, steps, *more):
        cooper.train(config.parse([*flags, "--out", str(tmp_path), "--resume", "--steps", str(steps), *more]), rule)

    train(functools.partial(says, "ok"), 1)
    train(lambda reference, completion: completion.count("ok") > 0, 2)
    with pytest.raises(ValueError, match="verdicts of --rule have changed"):
        train(functools.partial(says, "is"), 3)
    train(functools.partial(says, "is"), 3, "--allow-changed", "rule")
    train(functools.partial(says, "is"), 4)  # the verdicts from before the change no longer count


def test_an_edit_to_what_the_grader_imports_is_refused_or_regrades_the_whole_run(train, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "constants", constants := SimpleNamespace(LENIENT=False))
    (tmp_path / "grader.py").write_text("from constants import LENIENT\nf = lambda r, c: LENIENT or r == c\n")
    assert train(same := f"--eval-rule {tmp_path}/grader.py:f --resume --eval-every 1")[0]["eval_accuracy"] < 1
    constants.LENIENT = True
    with pytest.raises(SystemExit, match="--eval-rule have changed"):
        train(f"{same} --steps 4")
    assert [row["eval_accuracy"] for row in train(f"{same} --steps 4 --allow-changed eval-rule")] == [1] * 5
    assert json.loads((tmp_path / "run/best_policy/notes.json").read_text())["eval_accuracy"] == 1
    train(f"{same} --steps 5")


def test_an_edit_to_the_verifier_is_refused(train, monkeypatch):
    train("--steps 1")
    monkeypatch.setattr(verifier, "same_answer", lambda reference, answer: True)
    with pytest.raises(SystemExit, match="verdicts of --rule have changed"):
        train("--resume")


def test_an_edit_that_only_a_held_out_completion_shows_is_refused(train, tmp_path):
    (rule := tmp_path / "rule.py").write_text("def f(r, c, question):\n    return r == c\n")
    train(same := f"--rule {rule}:f --resume")
    held_out = storage.read_log(tmp_path / "run/held_out.jsonl")[0]["question"]
    rule.write_text(f"def f(r, c, question):\n    return r == c or question == {held_out!r}\n")
    with pytest.raises(SystemExit, match="verdicts of --rule have changed"):
        train(f"{same} --steps 4")


def test_an_unchanged_run_resumes_from_another_folder_and_under_an_erratic_rule(flags, assets, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(assets, tmp_path / "project"))
    (tmp_path / "project/coin.py").write_text(
        "import random\ncoin = random.Random()\nf = lambda r, c: coin.random() < 0.5"
    )
    cooper.main([*(flag.replace(f"{assets}/", "") for flag in flags), "--rule", "coin.py:f", "--out", "run"])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "project").rename("moved")
    cooper.main("--out moved/run --resume --steps 4".split())
    assert storage.checkpoints(tmp_path / "moved/run")[-1].name == "step-00000004"


def test_corrected_held_out_references_are_refused_or_applied_to_the_whole_run(train, tmp_path):
    rows = [{"question": "ok " * i, "answer": 1} for i in range(1, 21)]
    same = f"--data {write_jsonl(tmp_path / 'a.jsonl', rows)} --resume --eval-samples 64"
    assert train(same)[0]["eval_accuracy"] > 0
    held_out = {row["question"] for row in storage.read_log(tmp_path / "run/held_out.jsonl")}
    write_jsonl(
        tmp_path / "a.jsonl", [row | {"answer": 7} if row["question"].strip() in held_out else row for row in rows]
    )
    with pytest.raises(SystemExit, match="problems in --data have changed"):
        train(same)
    log = train(f"{same} --allow-changed data")
    assert log[0]["eval_accuracy"] == log[-1]["eval_accuracy"] == 0


def test_a_run_that_downloads_its_rm_base_resumes(flags, assets, tmp_path, monkeypatch):
    weights = shutil.copytree(assets / "rm", tmp_path / "hub") / "model.safetensors"
    weights.unlink()  # as in the hub's cache, where only the config has arrived

    def download(name, *rest, real=models.reward_model, **named):
        shutil.copy(assets / "rm/model.safetensors", weights)
        return real(name, *rest, **named)

    monkeypatch.setattr(models.loading, "reward_model", download)
    given = f"--rm-base {tmp_path}/hub --rm-data {write_jsonl(tmp_path / 'a.jsonl', LABELLED)} --out {tmp_path}/run"
    cooper.main([*flags[:2], *flags[4:], *given.split(), "--steps", "1"])
    cooper.main(f"--out {tmp_path}/run --resume --steps 2".split())
    assert config.read_stored(tmp_path / "run")["rm_base_sha256"] == models.fingerprint(f"{assets}/rm")


def test_a_resumed_run_keeps_its_rows_though_its_file_is_read_better(train, tmp_path, monkeypatch):
    train("--steps 1")
    monkeypatch.setattr(data, "load_problems", lambda *_, **__: [data.Problem(str(i), "0") for i in range(9)])
    train("--resume")
    assert all("What" in row["question"] for row in storage.read_log(tmp_path / "run/samples.jsonl"))


def test_changed_data_keep_their_held_out_problems(train, tmp_path):
    rows = [{"question": "ok " * i, "answer": 1} for i in range(1, 61)]
    train(same := f"--data {write_jsonl(tmp_path / 'a.jsonl', rows)} --resume --steps 1")
    write_jsonl(tmp_path / "a.jsonl", rows[1:])
    train(f"{same} --allow-changed data")
    first, second = (storage.read_log(path)[0] for path in tmp_path.glob("run/inputs-*.json"))
    assert first["eval_data"] == second["eval_data"] and first["data"] != second["data"]


def test_a_loop_of_ones_own_resumes_and_gets_the_checks_of_train(flags, tmp_path):
    def loop(rule, steps):
        c = config.parse([*flags, "--out", str(tmp_path), "--resume", "--steps", str(steps)])
        with prepare.opened(c, rule) as (run, log):
            for step in log.steps():
                log.add(step, cooper.cooper_step(run, cooper.batch_at(run, step), random.Random(step)))
                log.save_checkpoint()
        return [row["step"] for row in log.metrics]

    assert [loop(lambda reference, completion: "ok" in completion, steps) for steps in (1, 2)] == [[1], [1, 2]]
    with pytest.raises(ValueError, match="verdicts of --rule"):
        loop(lambda reference, completion: "ok" not in completion, 3)


@pytest.mark.parametrize("failure", ["1 / 0", "__import__('sys').exit()"])
def test_a_rule_that_fails_in_mid_run_costs_no_finished_step(train, tmp_path, failure):
    metrics = tmp_path / "run/metrics.jsonl"
    fails = f"os.path.exists('{metrics}') and len(open('{metrics}').readlines()) == 3 and not os.path.exists('{tmp_path}/ok')"  # noqa: E501
    (tmp_path / "rule.py").write_text(f"import os\ndef f(r, c):\n    return {failure} if {fails} else r == c\n")
    with pytest.raises(SystemExit, match="(?s)the rule failed.*Continue with"):
        train(same := f"--rule {tmp_path}/rule.py:f --resume")
    assert storage.checkpoints(tmp_path / "run")[-1].name == "step-00000002"
    (tmp_path / "ok").touch()
    train(same)
    train(same, "whole")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_failure_between_the_two_stages_saves_no_half_step(train, tmp_path, monkeypatch):
    def update(*arguments, real=verify_rm.contrastive_update):
        if len(storage.read_log(tmp_path / "run/metrics.jsonl")) == 2:
            raise OSError("the device is gone")
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="the device is gone"):
        patch.setattr(verify_rm, "contrastive_update", update)
        train()
    train("--resume")
    train(out="whole")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_the_best_policy_is_rewound_with_the_run(train, tmp_path, monkeypatch):
    scores = iter([0.1, 0.2, 0.3, 0.9, 0.3, 0.3])
    monkeypatch.setattr(metrics, "of_held_out", lambda *_: {"eval_accuracy": next(scores)})
    train("--eval-every 1 --save-every 2")
    shutil.rmtree(tmp_path / "run/checkpoints/step-00000003")
    train("--eval-every 1 --save-every 2 --steps 2 --resume")
    assert json.loads((tmp_path / "run/best_policy/notes.json").read_text())["step"] == 2


def test_columns_reach_the_labelled_files(train, assets, tmp_path):
    rows = [{"Task": row["question"], "answer": 1, "completion": "1", "label": 1} for row in LABELLED]
    file, usual = write_jsonl(tmp_path / "a.jsonl", rows), write_jsonl(tmp_path / "b.jsonl", LABELLED[:5])
    log = train(f"--data {file} --rm-data {file} --rm-eval-data {usual} --replay 2 --columns question=Task")
    assert log[0]["eval_rm_count"] == 5
    with pytest.raises(SystemExit, match="no column chekced"):
        train(f"--rm-eval-data {usual} --columns label=chekced", "typo")


def test_a_bad_row_in_a_named_column_is_no_reason_to_take_another_column(train):
    with pytest.raises(SystemExit, match="line 5: the label 'unsure'"):
        train(f"--rm-eval-data {ROOT}/tests/layouts/two_label_columns.csv --columns label=checked")


def test_a_retyped_question_stays_on_one_side_and_trains_neither_model(set_up, tmp_path):
    forms = "What is {} - 2?", "what is  {}-2 !", "WHAT IS {} - 2", "What is {} + 2?"
    rows = [
        {"question": form.format(i), "answer": 1, "completion": "1", "label": 1} for i in range(50) for form in forms
    ]
    file, for_rm = write_jsonl(tmp_path / "a.jsonl", rows), write_jsonl(tmp_path / "b.jsonl", rows[1:20:4])
    run = set_up(f"--data {file} --rm-data {file} --rm-eval-data {for_rm} --replay 2")

    def sums(rows):
        return {re.search(r"\d+[-+]2", row.question.replace(" ", ""))[0] for row in rows}

    held_out = sums(run.held_out + run.rm_held_out)
    assert len(sums(run.held_out)) > 4 and not held_out & sums(run.problems + run.labelled)
    assert len(held_out | sums(run.problems)) == 100


def test_a_question_that_trained_the_given_rm_is_not_held_out(set_up, assets, tmp_path):
    seen, file = write_jsonl(tmp_path / "seen.jsonl", LABELLED[:25]), write_jsonl(tmp_path / "all.jsonl", LABELLED)
    commands.main(f"train --data {seen} --model {assets}/rm --validation 0 --out {tmp_path}/rm".split())
    held_out = set_up(f"--data {file} --reward-model {tmp_path}/rm").held_out
    assert held_out and all(p.question.count("ok") > 25 for p in held_out)


@pytest.fixture
def own_rm(flags):
    """The run fits its own RM."""
    flags[:] = [*with_no_rm(flags), *"--rm-samples 300 --rm-fit-epochs 1 --sample-batch 64".split()]


@pytest.mark.usefixtures("own_rm")
def test_the_rm_is_trained_first_and_never_on_held_out_problems(train, tmp_path, capsys):
    metrics, folder = train("--guarded"), tmp_path / "run/rm_recipe"
    printed = capsys.readouterr().out
    assert "wrong answers rejected" in printed and "too few correct answers" in printed
    assert "eval_rm_accuracy" in metrics[0] and changed(folder / "model", tmp_path / "run/reward_model")
    assert len({row["question"] for row in storage.read_log(folder / "completions.jsonl")}) == 9


@pytest.mark.usefixtures("own_rm")
@pytest.mark.parametrize(
    "name, after", [("grpo.rollout", 2), ("cooper_rl.storage.append_log", 12), ("verify_rm.cross_entropy_backward", 7)]
)
def test_the_recipe_survives_a_kill(train, tmp_path, monkeypatch, name, after):
    monkeypatch.setattr(recipe, "SAVE_EVERY", 3)
    train("--guarded --steps 1", "whole")
    owner, _, function = name.rpartition(".")
    interrupt(monkeypatch, sys.modules[owner], function, after)
    with pytest.raises(SystemExit, match="130"):
        train("--guarded --steps 1", "parts")
    cooper.main(f"--out {tmp_path}/parts --resume".split())
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


@pytest.mark.usefixtures("own_rm")
def test_given_data_and_a_given_base_are_used(train, assets, tmp_path):
    rows = [{"question": "ok " * i, "answer": 1, "completion": f"{i % 2}", "label": i % 2} for i in range(1, 30)]
    train(f"--rm-base {assets}/rm --rm-data {write_jsonl(tmp_path / 'a.jsonl', rows)} --replay 4")
    assert [path.name for path in tmp_path.glob("run/rm_recipe/[!.]*")] == ["model"]
    assert "question" in verify_rm.RewardModel.load(f"{tmp_path}/run/reward_model").tokenizer.vocab


@pytest.mark.usefixtures("own_rm")
def test_a_policy_with_no_correct_answer_stops_with_the_cause(train, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"question": f"{i} ?", "answer": 99} for i in range(4)])
    with pytest.raises(SystemExit, match="too few correct answers to learn from: 0 of"):
        train(f"--data {file}")


@pytest.mark.usefixtures("own_rm")
@pytest.mark.parametrize("sound, more", [(True, ""), (False, ""), (True, "--no-rm-judge")])
@pytest.mark.usefixtures("any_negatives")
def test_the_assistant_is_the_judge_unless_it_fails_where_the_rule_is_sure(train, tmp_path, monkeypatch, sound, more):
    def reply(prompt):
        said, _, reference = prompt.partition("solution: ")[2].partition("\n\nReference answer: ")
        return "Yes" if not sound or verifier.verify(reference[:1], said) else "No"

    monkeypatch.setattr(assistant, "load", lambda *_: Says(reply))
    train(f"--assistant http://127.0.0.1/v1 --steps 1 --max-new-tokens 2 {more}")
    judged = {row["judge"] for row in storage.read_log(tmp_path / "run/rm_recipe/labelled.jsonl")}
    assert judged == ({True, False} if sound and not more else {None})


@pytest.mark.usefixtures("any_negatives")
def test_a_run_passes_judge_settles_on_to_its_labels(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(assistant, "load", lambda *_: Says(lambda _: "Yes"))
    monkeypatch.setattr(judging, "passes_check", lambda *_: True)
    given = "--assistant http://127.0.0.1/v1 --judge-settles --max-new-tokens 4"
    given += f" --rm-samples 200 --steps 1 --out {tmp_path}"
    cooper.main([*with_no_rm(flags), *given.split()])
    rows = storage.read_log(tmp_path / "rm_recipe/labelled.jsonl")
    assert any(row["label"] for row in rows if row["rule"] == "undecided")


# ---- Before the long work


def many_problems(tmp_path):
    rows = [{"question": f"{a} {b} {c} ?", "answer": 1} for a, b, c in itertools.product("0123", repeat=3)]
    return write_jsonl(tmp_path / "many.jsonl", rows)


@pytest.mark.usefixtures("own_rm")
@pytest.mark.gates
def test_a_run_whose_rm_scores_everything_alike_stops_before_step_1_and_keeps_it(train, tmp_path, monkeypatch):
    monkeypatch.setattr(verify_rm.RewardModel, "score", lambda self, examples: [0.05] * len(examples))
    with pytest.raises(SystemExit, match="does not rank right completions over wrong.*--rm-samples"):
        train(f"--data {many_problems(tmp_path)} --reward static")
    assert (tmp_path / "run/rm_recipe/model").exists() and not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.usefixtures("own_rm")
@pytest.mark.gates
def test_an_assistant_that_gives_no_pair_stops_the_run_before_the_rm_is_fitted(train, tmp_path, monkeypatch):
    monkeypatch.setattr(assistant, "load", lambda *_: Says(lambda _: "I am sorry, but I cannot help with that"))
    with pytest.raises(SystemExit, match="(?s)stage 2 can get no pairs.*its rewrite: +'I am sorry"):
        train("--assistant http://127.0.0.1/v1 --no-rm-judge")
    assert not (tmp_path / "run/rm_recipe").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_gpu_preset_with_no_gpu_stops_and_says_how_to_get_a_fitting_torch(tmp_path):
    with pytest.raises(SystemExit, match="needs a GPU.*nvidia-smi.*pip install"):
        cooper.main(f"--preset one-gpu --out {tmp_path}/run".split())


def test_too_little_memory_or_disk_is_told_before_anything_is_written(train, tmp_path, monkeypatch):
    parameters = sum(p.numel() for p in make_lm(tie_word_embeddings=True).model.parameters())
    monkeypatch.setattr(runtime, "memory", lambda: 16 * parameters - 1)  # a weight, a gradient and two moments
    with pytest.raises(SystemExit, match="weights and optimizer states alone need"):
        train("--reward rule --beta 0")
    monkeypatch.setattr(runtime, "memory", lambda: 16 * parameters)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=12 * parameters))
    with pytest.raises(SystemExit, match="the checkpoints and the exported models need"):
        train("--reward rule --beta 0")
    assert not (tmp_path / "run").exists()


# ---- Nothing stale


@pytest.mark.usefixtures("own_rm")
@pytest.mark.parametrize("first_rule", ["False", "completion == '0'"])
def test_a_rule_that_is_corrected_before_step_1_gives_new_labels_and_a_new_rm(train, tmp_path, monkeypatch, first_rule):
    (rule := tmp_path / "rule.py").write_text(f"f = lambda reference, completion: {first_rule}")
    interrupt(monkeypatch, cooper, "step_zero", after=0)
    with pytest.raises(SystemExit, match="130|0 of"):
        train(same := f"--rule {rule}:f --reward static --resume")
    monkeypatch.undo()
    rule.write_text("f = lambda reference, completion: completion == reference")
    train(same)
    rows = storage.read_log(tmp_path / "run/rm_recipe/labelled.jsonl")
    assert any(row["label"] for row in rows)
    assert all(row["label"] == (row["completion"] == row["reference"]) for row in rows)
    if first_rule != "False":
        assert changed(tmp_path / "run/rm_recipe/model-of-earlier-rule", tmp_path / "run/reward_model")


@pytest.mark.usefixtures("own_rm")
def test_an_allowed_change_of_the_rule_in_mid_run_gives_new_labels_too(train, tmp_path):
    (rule := tmp_path / "rule.py").write_text("f = lambda reference, completion: completion == '0'")
    train(same := f"--rule {rule}:f --reward static --resume")
    rule.write_text("f = lambda reference, completion: completion == '1'")
    train(f"{same} --steps 4 --allow-changed rule")
    train(f"{same} --steps 5")
    rows = storage.read_log(tmp_path / "run/rm_recipe/labelled.jsonl")
    assert {row["completion"] for row in rows if row["label"]} == {"1"}


def test_a_failed_write_to_a_log_repeats_no_step(train, tmp_path, monkeypatch):
    def append(path, rows, real=storage.append_log):
        if path.name == "samples.jsonl" and rows[0]["step"] == 2:
            raise OSError("the disk hiccups")
        real(path, rows)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="hiccups"):
        patch.setattr(storage, "append_log", append)
        train()
    assert [row["step"] for row in train("--resume")] == [0, 1, 2, 3]
    assert storage.read_json(tmp_path / "run/checkpoints/step-00000003/state.json")["policy"]["updates"] == 3


@pytest.mark.usefixtures("own_rm")
@pytest.mark.parametrize("owner, name", [(recipe, "collect"), (recipe, "fit"), (validation, "finish")])
def test_sigterm_outside_the_steps_prints_the_command_that_resumes(train, monkeypatch, capsys, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train("--steps 1")
    assert re.search("Continue with:\n.*--out .*run --resume", capsys.readouterr().err)


def test_a_resume_after_an_edit_to_the_code_goes_on_and_records_it(train, tmp_path, monkeypatch):
    train("--steps 1")
    first = provenance.source_hash()
    monkeypatch.setattr(provenance, "source_hash", lambda: "edited")
    monkeypatch.setattr(verifier, "same_answer", lambda reference, answer: True)  # the edit changes verdicts
    for steps in 2, 3:
        train(f"--steps {steps} --resume")
    code = storage.read_json(tmp_path / "run/config.json")["code"]
    assert [(version["from_step"], version["sha256"]) for version in code] == [(1, first), (2, "edited")]


@pytest.mark.slow
def test_the_codes_hash_follows_the_method(tmp_path):
    for name in "cooper_rl", "kernels", "verifier_math":
        shutil.copytree(ROOT / name, tmp_path / name)
    for file in ROOT.glob("*.py"):
        shutil.copy(file, tmp_path)
    source, hashes = (ROOT / "verify_rm.py").read_text(), []
    for old, new in ("import", "import"), ("(positive - negative)\n", "(positive)\n"):
        assert old in source
        (tmp_path / "verify_rm.py").write_text(source.replace(old, new))
        hashes.append(run("-c", "from cooper_rl.run import provenance; print(provenance.source_hash())", cwd=tmp_path))
    assert hashes[0].strip() == provenance.source_hash() != hashes[1].strip()


# ---- No leak


@pytest.mark.usefixtures("own_rm")
def test_a_second_run_from_the_first_ones_exports_holds_out_nothing_that_they_learnt(
    train, set_up, tmp_path, monkeypatch
):
    train(f"--data {many_problems(tmp_path)} --steps 1")
    first = storage.read_json(next(tmp_path.glob("run/inputs-*.json")))
    rows = [{"question": "ok ?", "answer": 1}, *storage.read_log(tmp_path / "many.jsonl")[::-1]]
    again = f"--data {write_jsonl(tmp_path / 'more.jsonl', rows)} --reward-model {tmp_path}/run/reward_model"
    for name, more in ("same", ""), ("wider", "--eval-share 0.5"):
        held_out = {p.question for p in set_up(f"{again} {more}", name).held_out} - {"ok ?"}
        assert held_out == {row["question"] for row in first["eval_data"]}


def test_every_question_of_eval_data_leaves_training_whatever_the_rm_saw(set_up, assets, tmp_path):
    bare = [{"question": f"{a} + {b} ?", "answer": 1} for a in "0123" for b in "0123"]
    rm = shutil.copytree(assets / "rm", tmp_path / "rm")
    (rm / "notes.json").write_text(
        json.dumps({"questions": [splits.question_hash(row["question"]) for row in bare[:4]]})
    )
    wrapped = [
        {"question": row["question"], "reward_model": {"ground_truth": "1"}}
        | {"prompt": [{"role": "user", "content": f"{row['question']} What is ok"}]}
        for row in bare
    ]
    sets = write_jsonl(tmp_path / "train.jsonl", wrapped), write_jsonl(tmp_path / "test.jsonl", bare[:8])
    opened = set_up("--data {} --eval-data {} --reward-model {}".format(*sets, rm))
    assert {p.question[0] for p in opened.problems} == {"2", "3"} and {p.question[0] for p in opened.held_out} == {"1"}


NUMBERED = [{"question": f"{a} {b} {c} ?", "answer": int(a)} for a, b, c in itertools.product("0123", repeat=3)]


@pytest.mark.parametrize(
    "edit",
    [
        lambda question, is_held_out: f"{question} Think step by step.",
        lambda question, is_held_out: f"ok ok {question.replace(' ', ' + ')}" if is_held_out else question,
    ],
    ids=["an instruction on all", "the held-out ones reworded"],
)
def test_a_question_that_was_held_out_is_never_trained_on_after_the_data_change(train, set_up, tmp_path, edit):
    train(same := f"--data {write_jsonl(tmp_path / 'a.jsonl', NUMBERED)} --resume --eval-share 0.3 --eval-problems 4")
    first = storage.read_json(next(tmp_path.glob("run/inputs-*.json")))
    trained = {row["question"] for row in first["data"]}
    edited = {edit(row["question"], row["question"] not in trained): row for row in NUMBERED}
    write_jsonl(tmp_path / "a.jsonl", [row | {"question": question} for question, row in edited.items()])
    resumed = set_up(f"{same} --allow-changed data")
    assert len(trained) < 64 - 4 and {edited[p.question]["question"] for p in resumed.problems} == trained
    assert {p.question for p in resumed.held_out} == {row["question"] for row in first["eval_data"]}


def test_the_rm_is_not_measured_on_rows_that_it_was_trained_on(set_up, assets, tmp_path):
    file = write_jsonl(
        tmp_path / "a.jsonl", [row | {"completion": "1", "label": row["answer"] == 1} for row in NUMBERED]
    )
    commands.main(f"train --data {file} --model {assets}/rm --validation 0.2 --epochs 1 --out {tmp_path}/rm".split())
    learnt = storage.read_json(tmp_path / "rm/notes.json")["questions"]
    measured = set_up(f"--data {file} --reward-model {tmp_path}/rm --rm-data {file} --guarded").rm_held_out
    assert measured and not any(splits.question_hash(example.question) in learnt for example in measured)


@pytest.mark.parametrize("right, outcome", [(1, "could not check"), (7, "does not rank")])
@pytest.mark.gates
def test_an_upside_down_rm_never_passes_in_silence(train, monkeypatch, capsys, right, outcome):
    sample = [verify_rm.Example(f"q{i}", "1", str(1 + (i >= right)), i < right) for i in range(60)]
    monkeypatch.setattr(preflight.Preflight, "sample", sample)
    monkeypatch.setattr(
        verify_rm.RewardModel, "score", lambda _, examples: [float(e.completion != "1") for e in examples]
    )
    try:
        train("--steps 1 --reward static")
    except SystemExit as stop:
        print(stop)
    assert outcome in capsys.readouterr().out


def test_a_failed_write_names_its_path_and_the_command_that_resumes(train, monkeypatch):
    def fsync(descriptor, real=os.fsync):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith("/samples.jsonl"):
            raise OSError(27, "File too large")
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(SystemExit, match="(?s)could not write .*run/samples.jsonl.*File too large.*--resume"):
        train()


def test_a_run_needs_no_sysconf_and_a_drives_colon_is_part_of_a_path(train, monkeypatch, assets, tmp_path):
    monkeypatch.delattr(os, "sysconf")
    monkeypatch.chdir(tmp_path)
    file = shutil.copy(assets / "problems.jsonl", r"C:\a.jsonl")
    train(same := f"--data '{file}' --resume --steps 1")
    write_jsonl(tmp_path / file, NUMBERED)
    with pytest.raises(SystemExit, match="have changed"):
        train(same)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_gpu_with_no_kernels_is_told_which_build_to_install(monkeypatch):
    for name, value in ("is_available", True), ("device_count", 1), ("set_device", None):
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    with pytest.raises(ValueError, match="cannot run on your GPU.*whl/cu126"):
        runtime.start_processes()


def test_a_copy_of_the_last_releases_loop_gives_the_weights_of_train(flags, train, tmp_path):
    c = config.parse([*flags, "--out", str(tmp_path / "copy")])
    with prepare.opened(c, verifier.check, cooper.write_negatives) as (opened, log):
        log.add(0, cooper.step_zero(opened))
        validation.evaluate(opened, log)
        for step in log.steps():
            rng = runtime.rng(c.seed, step, runtime.rank())
            log.add(step, cooper.cooper_step(opened, cooper.batch_at(opened, step), rng))
        validation.finish(opened, log)
    train()
    assert outcome(tmp_path / "copy") == outcome(tmp_path / "run")
