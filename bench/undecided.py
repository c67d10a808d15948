"""Does --judge-settles teach the RM the right answers that the rule cannot read? On examples/capitals.csv.

    python bench/undecided.py [--judge http://127.0.0.1:8080/v1]

Two RMs are fitted to the same completions, labelled with and without it, and measured on other questions. A script
is the judge and the truth: an answer is right if it names the capital and does not hedge. --judge is measured too.
"""

import argparse
import re
import runpy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import common

import assistant
import data
import eval as evaluation
import rm_recipe
import rules
import sampler
import verify_rm
from records import Example

RULE_FILE, RM_BASE = common.ROOT / "examples/own_rule.py", "cross-encoder/ms-marco-MiniLM-L6-v2"
rule, words = rules.load(f"{RULE_FILE}:short_answer"), runpy.run_path(str(RULE_FILE))["words"]


def is_right(reference: str, completion: str) -> bool:
    said = words(completion)
    return f" {' '.join(words(reference))} " in f" {' '.join(said)} " and not {"not", "t", "or"} & set(said)


class ScriptedJudge:
    failures = 0

    def ask(self, prompts: Sequence[str], temperature: float, seed: int) -> list[str | None]:
        parts = (re.findall(r"solution: (.*)\n\nReference answer: (.*?)\n", prompt, re.S)[0] for prompt in prompts)
        return ["Yes" if is_right(reference, completion) else "No" for completion, reference in parts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--judge", help="a model, or an OpenAI-compatible URL")
    parser.add_argument("--out", type=Path, default=Path("runs/undecided"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    lm, sampled = sampler.LanguageModel.load(common.SMALL_MODEL), args.out / "completions.jsonl"
    lm.prompting = sampler.Prompting(stop=["."])
    problems = data.load_problems(str(common.ROOT / "examples/capitals.csv"), maths=False)
    rm_recipe.collect_into(sampled, lm, "policy", [p for p in problems for _ in range(8)], sampler.Sampling(24), seed=0)
    training, test = data.split_by_question(data.load_examples(str(sampled), labelled=False, maths=False), 0.25, 0)
    test = [replace(e, label=is_right(e.reference, e.completion)) for e in dict.fromkeys(test)]
    missed = [e for e in test if e.label and rules.verdict(rule, e).status == "undecided"]
    wrong = [e for e in test if not e.label]

    def rm_accepts(settles: bool) -> list[float]:
        labelled, folder = args.out / f"labels-{settles}.jsonl", args.out / f"rm-{settles}"
        if not folder.exists():
            rm_recipe.label_into(labelled, training, ScriptedJudge(), rule, 256, settles)
            settings = rm_recipe.Train(str(labelled), folder, RM_BASE, lr=1e-4, batch_size=16)
            rm_recipe.train_on(data.load_examples(str(labelled), maths=False), [], settings)
        rm = verify_rm.RewardModel.load(str(folder))
        return [fmean(score > 0.5 for score in rm.score(examples)) for examples in (missed, wrong)]

    def judge_accepts(examples: list[Example]) -> float:
        return fmean(map(bool, assistant.judge(assistant.load(args.judge, 16), examples)))

    rows = {"RM, hybrid labels": rm_accepts(False), "RM, --judge-settles": rm_accepts(True)}
    rows |= {args.judge: [judge_accepts(missed), judge_accepts(wrong)]} if args.judge else {}
    header = ["accepts", f"of {len(missed)} right but undecided answers", f"of {len(wrong)} wrong answers"]
    evaluation.print_table(header, [[name, *(f"{share:.1%}" for share in shares)] for name, shares in rows.items()])


if __name__ == "__main__":
    main()
