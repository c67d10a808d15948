"""As 6520a8f was used: a loop of one's own, with a rule that returns a Verdict."""

import config
import cooper
import runlog
import runtime
import verifier


def rule(reference, completion):
    return verifier.Verdict("correct" if "ok" in completion else "wrong", completion, "")


flags = "--policy policy --reward-model rm --data problems.jsonl --prompts-per-step 4 --max-new-tokens 2 --out own"
for steps, more in (2, []), (3, ["--resume"]):
    c = config.parse([*flags.split(), "--steps", str(steps), *more])
    runlog.check_folder(c)
    run = cooper.set_up(c, rule)
    with runlog.opened(c, run.problems, run.learners) as log:
        for step in range(log.step + 1, c.steps + 1):
            rollouts, stats = cooper.cooper_step(run, cooper.batch_at(run, step), runtime.rng(c.seed, step))
            log.add(step, rollouts, stats | cooper.evaluate(run)[0])
        runtime.save_checkpoint(log.out, c.steps, run.learners)
assert [row["step"] for row in log.metrics] == [1, 2, 3] and all(row["grad_norm"] for row in log.metrics)
