"""The training recipe of VerifyRM: sample completions, label them, and fit the RM with cross-entropy.

    python verify_rm.py collect | label | train | score      (each has its own --help)

The paper labels by hybrid annotation: it keeps what a rule and an LLM judge label alike. Ours: with no
judge, the rule labels what it is sure of; with --judge-settles, the judge labels what the rule cannot.
A Cooper run with no --reward-model takes these same steps, in `follow`. Each runs under torchrun too.
"""

import collections
import copy
import importlib.util
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers

import assistant
import cli
import data
import rules
import runtime
import storage
import verifier
from cli import option
from records import Example, Problem
from sampler import LanguageModel, Prompting, Sampling, rollout
from verify_rm import RewardModel, cross_entropy_backward

if TYPE_CHECKING:
    from prepare import Run

VALIDATION = 0.05  # share of the labelled questions that measure the RM and never train it
FEW = 50  # labelled completions of one kind that are too few to learn from
SAVE_EVERY = 100  # steps of `fit` between checkpoints
_TRIAL, _PASS_MARK = 16, 14  # a judge is tried on so many right and wrong answers, and must know so many of each
_VERDICT_TOKENS = 64  # of a local judge's reply

# ---- 1. Collect


def collect_into(
    out: Path, lm: LanguageModel, name: str, problems: Sequence[Problem], sampling: Sampling, seed: int
) -> None:
    """Give each entry of `problems` one completion by the model `name` in `out`, unless it has one."""
    have = runtime.on_main(lambda: continue_log(out, ["model", "question", "reference"]))
    todo = []
    for p in problems:
        have[name, p.question, p.reference] -= 1
        if have[name, p.question, p.reference] < 0:
            todo.append(p)
    size = sampling.batch * runtime.world_size()
    for start in runtime.progress(range(0, len(todo), size), "collect"):
        mine = runtime.my_share(todo[start : start + size])
        rng = runtime.rng(seed, name, len(problems) - len(todo) + start + runtime.rank())
        groups = rollout(lm, [p.question for p in mine], 1, sampling, rng.getrandbits(63), [p.system for p in mine])
        rows = [
            {"model": name, "question": p.question, "reference": p.reference, "completion": group.texts[0]}
            for p, group in zip(mine, groups, strict=True)
        ]
        append_together(out, rows)


def append_together(path: Path, rows: list[dict[str, Any]]) -> None:
    rows = runtime.gather(rows)
    runtime.on_main(lambda: storage.append_log(path, rows))


def continue_log(path: Path, key: list[str], also: str = "completion") -> collections.Counter:
    """Count the rows that an earlier call wrote, by `key`, and cut off a half-written last line."""
    rows, is_ours = [], False
    with suppress(ValueError, TypeError):
        rows = storage.read_log(path)
        torn_line = path.read_bytes().rpartition(b"\n")[2] if path.exists() else b""
        is_ours = torn_line[:2] in (b"", b"{", b'{"') and all({*key, also} <= set(row) for row in rows)
    if not is_ours:
        raise FileExistsError(f"{path} holds something else: choose another --out")
    storage.write_log(path, rows)
    return collections.Counter(tuple(row[name] for name in key) for row in rows)


# ---- 2. Label


def hybrid_label(rule_status: str, judged: bool | None, judge_settles: bool = False) -> bool | None:
    """The label on which the rule and the judge agree, or None to drop the example.

    "undecided" counts as "not accepted", so it yields a negative only if the judge says no too.
    """
    if judge_settles and rule_status == "undecided":  # ours
        return judged
    return judged if judged == (rule_status == "correct") else None


def rule_label(example: Example, rule: verifier.Rule) -> bool | None:
    """Ours: the label with no judge, or None where the rule cannot be sure."""
    status = rules.verdict(rule, example).status
    if rules.surely_wrong(example, status, maths=rule is verifier.check):
        return False
    return status == "correct" or None


def passes_trial(judge: assistant.Assistant, examples: Sequence[Example], rule: verifier.Rule) -> bool:
    """Try the judge where the rule is sure, and say so if it fails. Every rank must come here."""
    pool = runtime.rng("trial").sample(list(examples), min(len(examples), 1000))
    statuses = [rules.verdict(rule, example).status for example in pool]
    right, wrong = ([e for e, s in zip(pool, statuses, strict=True) if s == wanted] for wanted in ("correct", "wrong"))
    right = right or [replace(example, completion=example.reference) for example in pool]
    if len(wrong) < _TRIAL:  # a rule may never say "wrong". Then take right answers to other questions
        moved = [replace(e, completion=other.completion) for e, other in zip(right, right[1:], strict=False)]
        wrong += [e for e in moved if e.reference not in e.completion and rule_label(e, rule) is not True]
    for label, known in (True, right[:_TRIAL]), (False, wrong[:_TRIAL]):
        with runtime.failing_together():
            verdicts = assistant.judge(judge, runtime.my_share(known))
            if isinstance(judge, assistant.ServedModel) and judge.refused > _TRIAL - _PASS_MARK:
                raise ConnectionError(f"the judge's server refuses our requests ({judge.last_refusal})")
        agreed = runtime.total(verdicts.count(label))
        if not known or agreed * _TRIAL < _PASS_MARK * len(known):
            found = f"it knows {agreed:.0f} of {len(known)} {'right' if label else 'wrong'} answers for what they are"
            runtime.say(f"note: the assistant is too weak a judge, so only the rule's verdicts count: {found}")
            return False
    return True


def label_into(
    out: Path,
    examples: Sequence[Example],
    judge: assistant.Assistant | None,
    rule: verifier.Rule,
    batch: int,
    judge_settles: bool = False,
) -> None:
    """Append the examples that get a label to `out`, and the others to a file beside it."""
    dropped = out.with_suffix(".dropped.jsonl")
    have = runtime.on_main(lambda: already_labelled(out, dropped, rule))
    todo = list((collections.Counter(examples) - have).elements())
    size = batch * runtime.world_size()
    spare = min(1 + batch // 10, len(examples) // 3)  # a few prompts may crash a server each time
    for start in runtime.progress(range(0, len(todo), size), "label"):
        mine = runtime.my_share(todo[start : start + size])
        with runtime.failing_together():
            verdicts = assistant.judge(judge, mine, spare) if judge else [None] * len(mine)
            rows = []
            for example, judged in zip(mine, verdicts, strict=True):
                status = rules.verdict(rule, example).status
                verdict = hybrid_label(status, judged, judge_settles) if judge else rule_label(example, rule)
                rows.append(asdict(example) | {"label": verdict, "rule": status, "judge": judged})
        append_together(out, [row for row in rows if row["label"] is not None])
        append_together(dropped, [row for row in rows if row["label"] is None])
    runtime.on_main(lambda: report_labels(out, dropped, judge))


def already_labelled(out: Path, dropped: Path, rule: verifier.Rule) -> collections.Counter[Example]:
    """What an earlier call has settled. Rows that were dropped with no verdict of a judge get another try."""
    key = ["question", "reference", "completion"]
    for path in out, dropped:
        continue_log(path, key, also="judge")
    disagreements = [row for row in storage.read_log(dropped) if row["judge"] is not None]
    storage.write_log(dropped, disagreements)
    as_loaded = verifier.reference_answer if rule is verifier.check else str
    rows = storage.read_log(out) + disagreements
    return collections.Counter(Example(r["question"], as_loaded(r["reference"]), r["completion"]) for r in rows)


def report_labels(out: Path, dropped: Path, judge: assistant.Assistant | None) -> None:
    kept, lost = storage.read_log(out), storage.read_log(dropped)
    print(f"kept {len(kept)} in {out}, {sum(row['label'] for row in kept)} of them correct")
    if not judge:
        return print(f"dropped {len(lost)} on which the rule is undecided to {dropped}")
    unreadable = sum(row["judge"] is None for row in lost)
    print(f"dropped {len(lost) - unreadable} disagreements and {unreadable} unreadable replies to {dropped}")
    if isinstance(judge, assistant.ServedModel) and judge.refused:
        runtime.say(f"of the unreadable, the server refused {judge.refused}: {judge.last_refusal}")
    if isinstance(judge, assistant.ServedModel) and judge.failures:
        runtime.say(f"of the unreadable, the server failed on {judge.failures}, to be tried again: {judge.last_error}")
    table = collections.Counter((row["rule"], row["judge"]) for row in kept + lost)
    print(f"{'rule':12}{'judge: yes':>12}{'no':>12}{'unreadable':>12}")
    for status in ("correct", "wrong", "undecided"):
        print(f"{status:12}" + "".join(f"{table[status, judged]:12}" for judged in (True, False, None)))


# ---- 3. Fit


def fit(
    rm: RewardModel,
    examples: Sequence[Example],
    epochs: int,
    batch_size: int,
    lr: float,
    seed: int,
    folder: Path | None = None,  # for checkpoints, to go on from after a kill
) -> None:
    """Cross-entropy with AdamW. The rate warms up over a tenth of the steps, then falls to 0."""
    lengths = [len(rm.encode(example)) for example in runtime.progress(examples, "encode", leave=False, delay=10)]
    rng = runtime.rng(seed, "batches")
    batches = [batch for _ in range(epochs) for batch in length_grouped(lengths, batch_size, rng)]
    learner = runtime.Learner(rm.model, lr, warmup=len(batches) // 10)
    done = storage.load_checkpoint(folder, {"reward_model": learner}) if folder else 0
    bar = runtime.progress(range(done, len(batches)), "reward model", initial=done, total=len(batches))
    for step in bar:
        mine = [examples[i] for i in runtime.my_share(batches[step])]
        loss = runtime.total(cross_entropy_backward(rm, mine, len(batches[step])))
        steps_left = len(batches) - step
        learner.lr = lr * min(1, steps_left / (len(batches) - learner.warmup))
        learner.step(loss)
        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
        if folder and (step + 1) % SAVE_EVERY == 0:
            storage.save_checkpoint(folder, step + 1, {"reward_model": learner})


def length_grouped(lengths: Sequence[int], size: int, rng: Any) -> list[list[int]]:
    """One epoch of batches, in random order. Sorting within pools of 8 batches saves padding."""
    order = rng.sample(range(len(lengths)), len(lengths))
    pools = (sorted(order[i : i + 8 * size], key=lengths.__getitem__) for i in range(0, len(order), 8 * size))
    batches = [pool[i : i + size] for pool in pools for i in range(0, len(pool), size)]
    return rng.sample(batches, len(batches))


def train_on(training: list[Example], validation: list[Example], c: "Train", folder: Path | None = None) -> None:
    """Fit a new RM as `c` says, report how good it is, and save it."""
    if len({example.label for example in training}) < 2:
        advice = "A rule that never says False needs a judge that passes its trial"
        raise ValueError(f"{c.data} must leave both correct and wrong completions to train on. {advice}")
    torch.manual_seed(c.seed)  # for the new head
    rm = RewardModel.load(c.model, c.micro_batch_tokens, new_head=True, lora=c.lora)
    if c.activation_checkpointing:
        runtime.checkpoint_activations(rm.model)
    runtime.say(f"training on {len(training)} completions; {len(validation)} of other questions are held out")
    fit(rm, training, c.epochs, c.batch_size, c.lr, c.seed, folder)
    runtime.on_main(lambda: storage.export(rm.model, rm.tokenizer, c.out))
    if validation:
        correct = sum(bool(example.label) for example in validation)
        majority = max(correct, len(validation) - correct) / len(validation)
        accuracy = rm.accuracy(validation)
        runtime.say(f"validation accuracy {accuracy:.3f}; majority class {majority:.3f}")
        if accuracy <= majority:
            advice = "It needs more labelled completions, more epochs, another learning rate or another base model"
            runtime.say(f"warning: this reward model is no better than always guessing the majority class. {advice}")
    runtime.say(f"saved {c.out}")


# ---- The same steps within a run


def follow(run: "Run", folder: Path) -> tuple[list[Example], list[Example]]:
    """The run's labelled completions, to train and to validate on. If it has no RM, fit one into folder/model."""
    c = run.config
    examples = run.labelled or sample_and_label(run, folder)
    training, validation = data.split_by_question(examples, VALIDATION, c.seed)
    if not training:
        raise ValueError("the labelled completions are all of one question, which leaves none to train on")
    if not (run.rm or runtime.on_main((folder / "model").exists)):
        settings = Train(
            data=c.rm_data or str(folder / "labelled.jsonl"),
            out=folder / "model",
            model=str(c.rm_base or c.policy),
            epochs=c.rm_fit_epochs,
            lr=c.rm_fit_lr,
            batch_size=min(128, max(16, len(examples) // 128)),  # a small set needs steps more than it needs size
            micro_batch_tokens=c.micro_batch_tokens,
            seed=c.seed,
            lora=c.lora,
            activation_checkpointing=c.activation_checkpointing,
        )
        train_on(training, validation, settings, folder)
    runtime.on_main(lambda: storage.remove_folder(folder / "checkpoints"))
    return training, validation


def sample_and_label(run: "Run", folder: Path) -> list[Example]:
    """Completions of the starting policy on training problems. Several for each, so that the RM must read them."""
    c = run.config
    completions, labelled, finished = folder / "completions.jsonl", folder / "labelled.jsonl", folder / ".labelled"
    if not runtime.on_main(finished.exists):
        runtime.say(f"sampling and labelling {c.rm_samples} completions for the reward model, into {folder}")
        order = runtime.rng(c.seed, "recipe").sample(run.problems, len(run.problems))
        asked = [order[i // 4 % len(order)] for i in range(c.rm_samples)]
        collect_into(completions, run.policy, str(c.policy), asked, c.sampling(), c.seed)
        unlabelled = runtime.on_main(lambda: storage.read_examples(completions))
        judge = judge_of(run, folder.parent, unlabelled)
        is_first_try = not runtime.on_main(labelled.exists)
        label_into(labelled, unlabelled, judge, run.rule, c.sample_batch, c.judge_settles)
        if judge and is_first_try and (failed := runtime.total(judge.failures)):
            raise ConnectionError(f"the judge's server failed on {failed:.0f} rows, which get one more try")
        runtime.on_main(finished.touch)

    examples = runtime.on_main(lambda: storage.read_examples(labelled))
    correct = sum(bool(example.label) for example in examples)
    cause = "the policy gives too few correct answers" if 5 * correct <= len(examples) else "there are too few labels"
    count = f"{correct} of {len(examples)} labelled completions are correct"
    advice = f"Read {completions}; then try more --rm-samples, --prompt-template, --max-new-tokens or easier --data"
    if correct == 0:
        raise ValueError(f"{cause} to learn from: {count}. {advice}")
    if correct < FEW:
        runtime.say(f"warning: {cause} to learn much from: {count}. {advice}")
    return examples


def judge_of(run: "Run", out: Path, examples: list[Example]) -> assistant.Assistant | None:
    """`trusted_judge`, with one trial for the whole of a run: on these completions, or else on fresh ones."""
    c, trial = run.config, out / "judge.json"
    if not (run.helper and c.rm_judge):
        return None
    if not runtime.on_main(trial.exists):
        asked = [] if examples else runtime.my_share(runtime.rng("trial").choices(run.problems, k=64))
        groups = rollout(run.policy, [p.question for p in asked], 2, c.sampling(), c.seed, [p.system for p in asked])
        fresh = [Example(p.question, p.reference, t) for p, g in zip(asked, groups, strict=True) for t in g.texts]
        passed = trusted_judge(run, examples + runtime.gather(fresh)) is not None
        runtime.on_main(lambda: storage.write_log(trial, [{"trusted": passed}]))
    return briefly(run.helper) if runtime.on_main(lambda: storage.read_log(trial))[0]["trusted"] else None


def trusted_judge(run: "Run", examples: list[Example]) -> assistant.Assistant | None:
    """The assistant, if it passes its trial. One that always says no would leave no correct label."""
    is_wanted = run.helper and run.config.rm_judge
    return run.helper if is_wanted and passes_trial(briefly(run.helper), examples, run.rule) else None


def briefly(helper: Any) -> assistant.Assistant:
    """A local model reserves a cache for its longest reply, and a verdict needs little."""
    if isinstance(helper, assistant.LocalModel):
        helper = copy.copy(helper)
        helper.max_new_tokens = _VERDICT_TOKENS
    return helper


# ---- The four commands


@contextmanager
def only_writer(out: Path) -> Iterator[None]:
    """Start the processes, and keep any other command from appending to `out` meanwhile."""
    runtime.start_processes()
    with ExitStack() as stack:

        def lock() -> None:
            storage.check_writable(out.parent)
            stack.enter_context(storage.locked(out.with_name(f".{out.name}.lock"), out))

        runtime.on_main(lock)
        yield


@dataclass
class Collect(cli.Samples):
    """Sample completions from models over problem sets. Run it again to continue."""

    policy: list[str] = option(..., "models to sample from")
    data: list[str] = option(..., "problem sets")
    out: Path = option(..., "JSON Lines file to append to")
    samples: int = option(1, "completions per problem and model", low=1)
    limit: int | None = option(None, "use only the first problems of each set", low=1)
    temperature: float = option(0.7, "sampling temperature", low=0)
    max_new_tokens: int = option(512, "longest completion", low=1)
    sample_batch: int = option(64, "completions sampled and written at a time", low=1)
    columns: str = option("", cli.COLUMNS_HELP)
    seed: int = option(0, "random seed")
    sampler: str = cli.sampler_option()


def collect(c: Collect) -> None:
    sets = [data.load_problems(source, c.columns, "train", c.limit, maths=not c.rule) for source in c.data]
    problems = data.for_rule(rules.load(c.rule), [p for problems in sets for p in problems])
    for name in c.policy:
        runtime.pretrained(transformers.AutoConfig, name)
    sampling = Sampling(c.max_new_tokens, c.temperature, batch=c.sample_batch, engine=c.sampler)
    with only_writer(c.out):
        for name in dict.fromkeys(c.policy):
            lm = LanguageModel.load(name, runtime.compute_dtype())
            lm.prompting = Prompting.of(c)
            fitting = [p for p in problems if lm.fits(p.question, c.max_new_tokens, p.system)]
            runtime.say(f"{name}: {len(fitting)} problems; {len(problems) - len(fitting)} more are too long")
            collect_into(c.out, lm, name, [p for p in fitting for _ in range(c.samples)], sampling, c.seed)


@dataclass
class Label(cli.Grades):
    """Label completions by the rule and, if given, an LLM judge that must agree. Run it again to continue."""

    data: str = option(..., "completions, as written by collect")
    judge: str | None = option(None, "a model, or an OpenAI-compatible URL[#model]")
    out: Path = option(Path("labelled.jsonl"), "JSON Lines file for the kept rows; the others go to NAME.dropped.jsonl")
    max_new_tokens: int = option(1024, "longest reply of the judge, reasoning included", low=1)
    sample_batch: int = option(32, "rows judged and written at a time", low=1)
    columns: str = option("", cli.COLUMNS_HELP)
    judge_settles: bool = option(False, cli.JUDGE_SETTLES_HELP)


def label(c: Label) -> None:
    if c.judge_settles and not c.judge:
        raise ValueError("--judge-settles needs a --judge")
    rule = rules.load(c.rule)
    examples = data.for_rule(rule, data.load_examples(c.data, c.columns, "train", labelled=False, maths=not c.rule))
    with only_writer(c.out):
        judge = assistant.load(c.judge, c.max_new_tokens, c.sample_batch) if c.judge else None
        if judge and c.judge_settles and not passes_trial(judge, examples, rule):
            raise ValueError("the judge is too weak for --judge-settles")
        label_into(c.out, examples, judge, rule, c.sample_batch, c.judge_settles)


@cli.defaults_from(lambda given: {"lr": 2e-4} | given if given.get("lora") else given)
@dataclass
class Train(cli.Grades):
    """Train a reward model with binary cross-entropy. Runs under torchrun too."""

    data: str = option(..., "labelled completions")
    out: Path = option(..., "folder for the trained model")
    model: str = option("Qwen/Qwen2.5-Math-1.5B-Instruct", "pretrained model to start from")
    epochs: int = option(3, "passes over the data", low=1)
    lr: float = option(2e-5, "peak learning rate", low=0)
    batch_size: int = option(128, "examples per step, over all processes", low=1)
    validation: float = option(0.05, "share of the questions held out", low=0)
    micro_batch_tokens: int | None = option(None, "tokens per forward pass", low=1)
    columns: str = option("", cli.COLUMNS_HELP)
    seed: int = option(0, "random seed")
    lora: int = option(0, cli.LORA_HELP, low=0)
    activation_checkpointing: bool = option(False, "recompute layers in backward to save memory")


def train(c: Train) -> None:
    storage.refuse_to_overwrite(c.out)
    if c.lora and not importlib.util.find_spec("peft"):
        raise ValueError("--lora needs a package: pip install peft")
    examples = data.for_rule(rules.load(c.rule), data.load_examples(c.data, c.columns, "train", maths=not c.rule))
    runtime.start_processes()
    train_on(*data.split_by_question(examples, c.validation, c.seed), c)


@dataclass
class Score(cli.Grades):
    """Give each completion in a file its reward."""

    reward_model: str = option(..., "a trained reward model")
    data: str = option(..., "completions, with or without labels")
    out: Path = option(..., "JSON Lines file to write")
    micro_batch_tokens: int | None = option(None, "tokens per forward pass", low=1)
    columns: str = option("", cli.COLUMNS_HELP)


def score(c: Score) -> None:
    storage.refuse_to_overwrite(c.out)
    examples = data.load_examples(c.data, c.columns, labelled=False, maths=rules.load(c.rule) is verifier.check)
    runtime.start_processes()
    scores = RewardModel.load(c.reward_model, c.micro_batch_tokens).score_together(examples)
    rows = [
        {"question": e.question, "reference": e.reference, "completion": e.completion, "score": reward}
        for e, reward in zip(examples, scores, strict=True)
    ]
    runtime.on_main(lambda: storage.write_log(c.out, rows))
    runtime.say(f"scored {len(scores)} completions into {c.out}; mean reward {math.fsum(scores) / len(scores):.3f}")


def main(argv: Sequence[str]) -> None:
    with cli.program():
        cli.run_command(
            argv, collect=(Collect, collect), label=(Label, label), train=(Train, train), score=(Score, score)
        )


if __name__ == "__main__":
    main(sys.argv[1:])
