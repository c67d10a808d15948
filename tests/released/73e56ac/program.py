"""As 73e56ac was used: a rule that reads its reference as JSON, guards by `replace`, and the run's two steps."""

from dataclasses import replace

import config
import cooper
import prepare
import rules
import runlog
import storage

flags = "--policy policy --reward-model rm --prompts-per-step 4 --group-size 32 --max-new-tokens 1 --steps 1"
plain = config.parse(f"{flags} --data 73e56ac/lists.jsonl --rule 73e56ac/rule.py:listed".split())
guarded = replace(plain, guarded=True, out="a")
assert guarded.std_floor and guarded.mine_negatives and not plain.std_floor
assert all(row["rule_accuracy"] > 0 for row in storage.read_log(cooper.train(guarded) / "metrics.jsonl"))

c = replace(guarded, resume=True)
run = prepare.load(c, rules.load(c.rule))
models = prepare.source_models(c)
with runlog.opened(c, run.problems, run.learners, models, first=lambda out: prepare.complete(run, out)) as log:
    assert log.step == 1 and run.learners["policy"].counts["updates"] == 1
