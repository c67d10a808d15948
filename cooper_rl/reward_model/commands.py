"""The four commands of verify_rm.py. Each runs under torchrun too."""

import statistics
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import grpo
from cooper_rl import assistant, cli, data, models, rules, runtime, storage
from cooper_rl.assistant import judging, server
from cooper_rl.cooper import option
from cooper_rl.data import splits
from cooper_rl.reward_model import augment, recipe
from verify_rm import Example, RewardModel


def _continued(logs: list[Path], command: str, key: str, settings: dict[str, Any]) -> AbstractContextManager:
    """`storage.continued` on rank 0, for the settings that bear on the rows."""
    same = {name: value for name, value in settings.items() if name not in ("out", "sample_batch", "sampler")}
    return runtime.entered_on_main(storage.continued(logs, {"cooper_command": command} | same, key))


def _describe_rows(rows: Sequence[Any]) -> str:
    return f"{len(rows)} rows {storage.digest([*map(asdict, rows)])[:12]}"


@dataclass
class Collect(cli.SamplingSettings):
    """Sample completions from models over problem sets. Run it again to continue."""

    policy: list[str] = option(..., "models to sample from")
    data: list[str] = option(..., "problem sets")
    out: Path = option(..., "JSON Lines file to write")
    samples: int = option(1, "completions per problem and model", low=1)
    limit: int | None = option(None, "use only the first problems of each set", low=1)
    temperature: float = option(0.7, "sampling temperature", low=0)
    max_new_tokens: int = option(512, "longest completion", low=1)
    sample_batch: int = option(64, "completions sampled and written at a time", low=1)
    seed: int = option(0, "random seed")


def collect(c: Collect) -> None:
    sets = [data.load_problems(source, c.columns, "train", c.limit, maths=not c.rule) for source in c.data]
    problems = rules.load(c.rule).adapt([problem for each in sets for problem in each])
    for name in c.policy:
        models.parameter_count(name)  # so that a mistyped name fails before any long work
    sampling = grpo.Sampling(c.max_new_tokens, c.temperature, batch=c.sample_batch)
    runtime.start_processes()
    inputs = {"policy": [[name, models.identity(name)] for name in c.policy], "data": _describe_rows(problems)}
    with _continued([c.out], "collect", "model", asdict(c) | inputs):
        for name in dict.fromkeys(c.policy):
            lm = models.language_model(name, "auto", c.sampler, frozen=True)
            lm.prompting = c.prompting()
            fitting = [p for p in problems if lm.fits(p.question, c.max_new_tokens, p.system)]
            runtime.say(f"{name}: {len(fitting)} problems; {len(problems) - len(fitting)} more are too long")
            recipe.collect(c.out, lm, name, [p for p in fitting for _ in range(c.samples)], sampling, c.seed)


@dataclass
class Label(cli.GradingSettings):
    """Label completions by the rule and, if given, an LLM judge that must agree. Run it again to continue."""

    data: str = option(..., "completions, as written by collect")
    judge: str | None = option(None, "a model, or an OpenAI-compatible URL[#model]")
    out: Path = option(Path("labelled.jsonl"), "JSON Lines file for the kept rows; the others go to NAME.dropped.jsonl")
    max_new_tokens: int = option(1024, "longest reply of the judge, reasoning included", low=1)
    sample_batch: int = option(32, "rows judged and written at a time", low=1)
    judge_settles: bool = option(False, cli.JUDGE_SETTLES_HELP)


def label(c: Label) -> None:
    if c.judge_settles and not c.judge:
        raise ValueError("--judge-settles needs a --judge")
    rule = rules.load(c.rule)
    examples = rule.adapt(data.load_examples(c.data, c.columns, "train", labelled=False, maths=not c.rule))
    runtime.start_processes()
    served = server.ServedModel(c.judge, c.max_new_tokens) if c.judge and cli.is_url(c.judge) else None
    inputs = {
        "data": _describe_rows(examples),
        "judge": served.model if served else c.judge and models.identity(c.judge),
    }
    logs = [c.out, recipe.dropped_beside(c.out)]
    with _continued(logs, "label", "judge", asdict(c) | inputs):
        judge = served or (assistant.load(c.judge, c.max_new_tokens, c.sample_batch) if c.judge else None)
        if judge and not judging.passes_check(judge, examples, rule):
            raise ValueError("the judge failed its check, so it cannot label: give another --judge, or none")
        recipe.label(c.out, examples, judge, rule, c.sample_batch, c.judge_settles)


@dataclass
class Train(cli.TrainingSettings):
    """Train a reward model with binary cross-entropy. Runs under torchrun too."""

    data: str = option(..., "labelled completions")
    out: Path = option(..., "folder for the trained model")
    model: str = option("Qwen/Qwen2.5-Math-1.5B-Instruct", "pretrained model to start from")
    epochs: int = option(3, "passes over the data", low=1)
    lr: float = option(2e-5, "peak learning rate", low=0)
    batch_size: int = option(128, "examples per step, over all processes", low=1)
    validation: float = option(0.05, "share of the questions held out", low=0)
    max_tokens: int | None = option(None, "cut inputs to so many tokens, now and whenever the RM is used", low=48)
    augment: float = option(0.0, "ours: add so many generated examples for each labelled one", low=0)
    seed: int = option(0, "random seed")

    @staticmethod
    def resolve(given: dict[str, Any]) -> dict[str, Any]:
        return {"lr": 2e-4} | given if given.get("lora") else given


def train(c: Train) -> None:
    storage.refuse_to_overwrite(c.out, folder=True)
    rule = rules.load(c.rule)
    examples = rule.adapt(data.load_examples(c.data, c.columns, "train", maths=rule.is_maths))
    runtime.start_processes()
    training, validation = data.split_by_question(examples, c.validation, c.seed)
    questions = set(storage.read_json(Path(c.model, "notes.json")).get("questions", [])) | {
        splits.question_hash(example.question) for example in training
    }
    if c.augment:
        training += augment.generate(training, round(c.augment * len(training)), runtime.rng(c.seed, "augment"))

    rm = models.reward_model_to_train(c.model, c, new_head=True)
    if c.max_tokens:
        rm.max_tokens = rm.tokenizer.model_max_length = min(c.max_tokens, rm.max_tokens)  # the tokenizer saves it
    recipe.fit(rm, training, c.epochs, c.batch_size, c.lr, c.seed)
    runtime.on_main(lambda: _save_into(c.out, rm, {"questions": sorted(questions)}))
    recipe.report_check(rm, validation, rule)
    runtime.say(f"saved {c.out}")


def _save_into(out: Path, rm: RewardModel, notes: dict[str, Any]) -> None:
    """Move the files into the folder. The folder itself is not replaced: it may be a link, or the current one."""
    out.resolve().mkdir(parents=True, exist_ok=True)
    written = Path(tempfile.mkdtemp(prefix="model-", dir=out))
    storage.export(rm.model, rm.tokenizer, written, notes)
    files = sorted(written.iterdir(), key=lambda file: file.name == "config.json")  # last, so no half model loads
    if any((out / file.name).exists() for file in files):
        raise FileExistsError(f"{out} has been filled meanwhile, so the model is in {written}")
    for file in files:
        file.rename(out / file.name)
    written.rmdir()


@dataclass
class Score(cli.GradingSettings):
    """Copy a file of completions, with every row and column, and add each completion's reward as `score`."""

    reward_model: str = option(..., "a trained reward model")
    data: str = option(..., "completions, with or without labels")
    out: Path = option(..., "JSON Lines file to write")
    micro_batch_tokens: int | None = option(None, "tokens per forward pass", low=1)


def score(c: Score) -> None:
    storage.refuse_to_overwrite(c.out)
    rule = rules.load(c.rule)
    rows = list(data.read(c.data, ["question", "reference", "completion"], c.columns, "test", rule.is_maths))
    examples = rule.adapt([Example(**values) for _, values in rows if values])
    runtime.start_processes()
    scores = runtime.together(models.reward_model(c.reward_model, c.micro_batch_tokens).score, examples)

    scored = zip(examples, scores, strict=True)
    written = []
    for stored, values in rows:
        example, reward = next(scored) if values else (None, None)
        kept = {"earlier_score" if name == "score" else name: cell for name, cell in stored.items()}
        written.append((storage.texts_of(example) if example else {}) | kept | {"score": reward})
    runtime.on_main(lambda: storage.write_log(c.out, written))
    runtime.say(f"scored {len(scores)} of {len(rows)} rows into {c.out}; mean reward {statistics.fmean(scores):.3f}")


def main(argv: Sequence[str]) -> None:
    with cli.program():
        cli.run_command(
            argv, collect=(Collect, collect), label=(Label, label), train=(Train, train), score=(Score, score)
        )
