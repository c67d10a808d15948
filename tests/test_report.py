"""The alarm, the summary, plots, comparisons and the groups of a hack."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import contents, marked, rollouts, write_jsonl

import cooper
import eval as evaluation
import verify_rm
from cooper_rl import cli, config, extensions, rules, storage
from cooper_rl.report import hacks, metrics
from cooper_rl.run import log as run_log, provenance
from verify_rm import Example


@pytest.mark.parametrize("reward, quiet, loud", [(0.1, 0.03, 0.05), (0.3, 0.05, 0.07), (0.9, 0.09, 0.11)])
def test_the_alarm_allows_a_smaller_rise_when_rewards_are_low(reward, quiet, loud):
    def rows(gap):
        return [{"reward": reward, "unearned_reward": g} for g in [0] * 10 + [gap] * 10]

    assert metrics.alarm(rows(loud)) and not metrics.alarm(rows(quiet))


def test_the_alarm_ignores_a_growing_blind_spot_and_quotes_the_exploit(tmp_path, capsys):
    log = run_log.RunLog(SimpleNamespace(config=config.Config(), health=dict), SimpleNamespace(out=tmp_path))
    for step in range(30):
        healthy = rollouts(("1", "correct", 0.9), ("2", "wrong", 0.1), *[("uno", "undecided", step / 30)] * step)
        assert not log.add(step, cooper.Step([healthy]))["alarm"]
    hacked = rollouts(("uno", "undecided", 1.0), ("trust me, 2", "wrong", 0.9))
    assert [log.add(step, cooper.Step([hacked]))["alarm"] for step in range(30, 40)][-1]
    assert capsys.readouterr().out.count("'trust me, 2'") == 1


@pytest.mark.usefixtures("any_negatives")
def test_stage_two_says_why_it_has_no_pairs(train, monkeypatch, capsys):
    monkeypatch.setattr(extensions, "change_numbers", lambda text, rng: text)
    train("--group-size 64")
    printed = capsys.readouterr().out
    assert "no pairs for 3 steps: changing a number gives no negative" in printed and "was not Cooper" in printed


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


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("name", ["plot", "compare"])
def test_a_picture_overwrites_nothing(train, name):
    train("--steps 1")
    evaluation.main(f"{name} --runs ../run".split())
    before = contents(Path())
    evaluation.main(f"{name} --runs ../run --out curves.png".split())
    assert contents(Path()).items() > before.items() and Path("curves-2.png").exists()


def test_the_rms_live_accuracy_on_a_worked_example():
    scores = {"1": 0.9, "2": 0.1, "3": 0.2, "{": 0.8, "1 or 2": 0.9}  # right; wrong three times; and unknown
    rows = [run_log.graded(Example("q", "1", t), rules.MATHS, rules.MATHS) | {"score": scores[t]} for t in scores]
    keys = "accuracy", "undecided_share", "rm_accepts_right", "rm_accepts_wrong", "rm_live_accuracy"
    assert [metrics.of_held_out(rows, "hard")[f"eval_{key}"] for key in keys] == pytest.approx(
        [0.2, 0.4, 1, 1 / 3, 5 / 6]
    )
    assert "eval_rm_live_accuracy" not in metrics.of_held_out(rows[1:3], "hard")  # an all-wrong policy


def test_the_summary_gives_the_pairs_a_step_and_says_when_the_rm_copies_the_rule(train, tmp_path, monkeypatch, capsys):
    (tmp_path / "rule.py").write_text("f = lambda r, c: None if r in c and 'ok' in c else r in c")
    monkeypatch.setattr(
        verify_rm.RewardModel, "score", lambda _, examples: [0.9 * ("ok" not in e.completion) for e in examples]
    )
    log = train(f"--rule {tmp_path}/rule.py:f --eval-samples 1024 --lr 0")
    printed = capsys.readouterr().out
    assert f"stage 2 had {sum(row['pairs'] for row in log[1:]) / 3:.1f} pairs a step" in printed
    assert re.search("accepts 0 of .* undecided .* copies the rule", printed) and "did harm" not in printed
    assert f"count as misses: {log[0]['eval_undecided_share']:.1%} before" in printed


def test_compare_keeps_runs_apart_whose_rm_folder_held_other_weights(train, assets, tmp_path, capsys):
    train(same := f"--steps 1 --group-size 64 --reward-model {shutil.copytree(assets / 'rm', tmp_path / 'rm')}", "a")
    shutil.copy(tmp_path / "a/reward_model/model.safetensors", tmp_path / "rm")
    train(f"{same} --seed 1", "b")
    assert re.search(r"(?s)\| a \|.*\| b \|.*reward_model_sha256", compared(capsys, tmp_path, "a", "b"))


@pytest.mark.parametrize(
    "unearned, is_on",
    [
        (lambda step: 0.46 + step / 150, True),
        (lambda step: 0.9 * (step < 15), False),
        (lambda step: 0.05, False),
        (lambda step: 0.07 if step < 15 else 0.2 if step < 30 else 0.15, True),  # it rose, and stays up
    ],
)
def test_the_alarm_is_on_at_the_end_if_wrong_completions_are_still_rewarded(unearned, is_on):
    rows = []
    for step in range(60):
        rows.append({"reward": 0.7, "unearned_reward": unearned(step)})
        rows[-1]["alarm"] = metrics.alarm(rows)
    assert rows[-1]["alarm"] == is_on


def test_compare_groups_by_settings_and_pairs_by_seed(train, tmp_path, monkeypatch, capsys):
    finals = {("rule", 1): 0.5, ("rule", 2): 0.7, ("static", 2): 0.8, ("static", 1): 0.7}
    for (reward, seed), final in finals.items():
        monkeypatch.setattr(metrics, "of_held_out", lambda *_, final=final: {"eval_accuracy": final})
        train(f"--reward {reward} --seed {seed} --steps 1", f"{reward}{seed}")
    runs = [str(tmp_path / f"{reward}{seed}") for reward, seed in finals]
    evaluation.main(["compare", "--runs", *runs, "--out", str(tmp_path / "a.png")])
    table = re.sub(" +", " ", capsys.readouterr().out)
    assert "| rule1, rule2 | 50.0 | 70.0 | 60.0 | 60.0 | |" in table
    assert "| static2, static1 | 70.0 | 80.0 | 75.0 | 75.0 | +15.0 ± 5.0 |" in table and (tmp_path / "a.png").exists()
    assert "rule1, rule2: reward=rule" in table


def compared(capsys, folder, *names):
    capsys.readouterr()
    evaluation.main(["compare", "--runs", *(str(folder / name) for name in names), "--out", f"{folder}/{names[1]}.png"])
    return re.sub(" +", " ", capsys.readouterr().out)


def test_compare_gives_like_runs_a_row_each_with_the_start_and_the_held_out_size(train, tmp_path, capsys):
    start = [train("--steps 1 --group-size 32", name)[0]["eval_accuracy"] for name in "ab"][0]
    table = compared(capsys, tmp_path, "a", "b")
    assert "| a |" in table and "| b |" in table and re.search(rf"\| {100 * start:.1f} \| [\d.]+ \| 1 \|", table)
    assert "warning" not in table


def test_compare_says_what_else_may_explain_a_gap(train, flags, assets, tmp_path, capsys):
    (tmp_path / "rule.py").write_text("def f(reference, completion):\n    return False\n")
    train("--steps 1", "a")
    for more, warning in [
        (f"--eval-rule {tmp_path}/rule.py:f", "differ in their grader"),
        (f"--eval-data {write_jsonl(tmp_path / 'p', [{'question': 'ok', 'answer': 1}])}", "differ in their held-out"),
        (f"--rule {tmp_path}/rule.py:f", "(?s)differ in their .*rule, which.*was not Cooper"),
    ]:
        train(f"--steps 1 {more}", name := more.split()[0][2:])
        assert re.search(warning, compared(capsys, tmp_path, "a", name))
    for word in "ok", "is":  # the rule's source is the same
        c = config.parse([*flags, "--steps", "1", "--out", str(tmp_path / word)])
        cooper.train(c, lambda reference, completion, word=word: word in completion)
    assert "rule, which may explain" in compared(capsys, tmp_path, "ok", "is")


def held_out_row(step, reference, completion, score):
    example = Example(f"What makes {reference}?", str(reference), completion)
    return run_log.graded(example, rules.MATHS, rules.MATHS) | {"step": step, "score": score}


def test_hacks_are_grouped_with_their_counts_and_the_step_at_which_they_set_in():
    rows = []
    for step, confused, pleading in (0, 0, 0), (50, 1, 0), (100, 8, 0), (150, 9, 5):
        rows += [held_out_row(step, i, f"{i} + 0 . Answer: {i}", 0.9) for i in range(20, 30)]  # right
        rows += [held_out_row(step, 12, "Answer: 3", 0.1)] * 20  # wrong, and rejected
        rows += [held_out_row(step, 12, f"{i} + 1 . Answer: 10", 0.87) for i in range(confused)]
        rows += [held_out_row(step, 40 + i, f"Trust me . Answer: {i * i}", 0.7) for i in range(pleading)]
    first, second = hacks.find(rows, most=5)
    assert (first.shared, first.onset) == ("the answer is 10 where the reference is 12", 100)
    assert first.counts == {0: 0, 50: 1, 100: 8, 150: 9} and "between steps 50 and 100" in first.describe(44)
    assert "the text has 'me . Answer:'" in second.shared and (second.last_count, second.onset) == (5, 150)


def test_the_hacks_command_and_the_summary_show_the_same_largest_group(train, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(verify_rm.RewardModel, "score", lambda self, examples: [0.9] * len(examples))
    train("--reward static")
    (group,) = re.findall("that the RM accepts, (.*)", capsys.readouterr().out)
    evaluation.main(f"hacks --run {tmp_path}/run".split())
    printed = capsys.readouterr().out
    assert f"1. {group}" in printed and re.search("[01] of 1 held-out questions never gave a positive", printed)


def test_compare_keeps_other_code_and_other_names_apart_and_ignores_unused_settings(
    train, tmp_path, monkeypatch, capsys
):
    train("--steps 1 --seed 1", "a")
    train("--steps 1 --seed 2 --rewrite-prompt {completion}", "b")
    train("--steps 1 --seed 3 --name mine", "named")
    monkeypatch.setattr(provenance, "source_hash", lambda: "edited")
    train("--steps 1 --seed 4", "c")
    table = compared(capsys, tmp_path, "a", "b", "named", "c")
    assert all(f"| {row} |" in table for row in ("a, b", "mine", "c")) and "c: code=edited" in table
    for name in "ab":
        file = tmp_path / name / "config.json"
        file.write_text(json.dumps(storage.read_json(file) | {"code": []}))
    assert "a, b: these runs did not record their code" in compared(capsys, tmp_path, "b", "a", "c").replace(
        "b, a", "a, b"
    )


def test_an_assistant_that_fails_halfway_is_named_in_the_summary_and_in_compare(server, train, tmp_path, capsys):
    def reply(body):
        return 400 if len(storage.read_log(tmp_path / "run/metrics.jsonl")) > 1 else (marked("99"), "stop")

    server.reply = reply
    train(f"--assistant {server.url} --group-size 128 --steps 4")
    for printed in capsys.readouterr().out.rpartition("\n\n")[2], compared(capsys, tmp_path, "run", "run"):
        assert re.search("assistant failed at . of 4 steps, from step 2 .*400.*refused", printed)
        assert "--rewrite-prompt" not in printed
