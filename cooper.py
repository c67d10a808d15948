"""Cooper (arXiv 2508.05613): train a policy against a reward model (RM) that is retrained alongside it.

    stage 1   sample a group of completions for each question, reward each with the RM, update the policy with GRPO
    stage 2   pair a completion that the rule-based verifier accepts with a wrong rewrite of it, and update the RM

Read `cooper_step` first. It is the paper's Figure 2, and docs/walkthrough.md follows it with real numbers. What is
marked "ours" is not in the paper. A copy of this file needs grpo.py, verify_rm.py and verifier.py with their own files;
examples/minimal.py trains with those alone. Only the command line, at the end, needs cooper_rl/.

    torchrun cooper.py                        # a built-in task with tiny models, on a CPU
    torchrun cooper.py --task pretrained      # SmolLM2-135M on arithmetic, on a CPU
    torchrun cooper.py --preset one-gpu       # Qwen2.5-0.5B-Instruct on GSM8K
"""

import collections
import copy
import functools
import math
import os
import random
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
import torch.distributed as dist

import grpo
import verifier
import verify_rm
from verifier import Rule
from verify_rm import Example, Pair, without_reasoning

T = TypeVar("T")
SECONDS: dict[str, float] = collections.defaultdict(float)  # spent in each part of a step, for the log

# ---- Settings and state


def option(default: Any, help: str, low: float | None = None, choices: Sequence[str] = (), heading: str = "") -> Any:
    """A setting. The command line makes a flag of it, and checks its range. A heading starts a group in --help."""
    return field(default=default, metadata={"help": help, "low": low, "choices": choices, "heading": heading})


@dataclass
class Settings:
    """The defaults are those of the authors' released example. Presets and built-in tasks bring their own."""

    policy: str | None = option(None, "hub name or folder of a causal LM", heading="what to train")
    reward_model: str | None = option(None, "hub name or folder of a VerifyRM")
    assistant: str | None = option(None, "the LLM that writes negatives and judges: a model, or a URL[#model]")
    reward: str = option("cooper", "a retrained RM, a frozen RM, or the rule", choices=("cooper", "static", "rule"))
    seed: int = option(0, "random seed; also picks a built-in task's models", low=0)

    steps: int = option(180, "training steps", low=1, heading="stage 1: policy optimization")
    prompts_per_step: int = option(64, "questions per step, over all processes", low=1)
    group_size: int = option(16, "completions per question", low=2)
    temperature: float = option(1.0, "sampling temperature", low=0.01)
    top_p: float = option(1.0, "nucleus size", low=0.001)
    max_new_tokens: int = option(512, "longest completion", low=1)
    lr: float = option(1e-6, "the policy's learning rate", low=0)
    warmup: int = option(20, "updates of linear warm-up", low=0)
    clip: float = option(0.2, "the ratio is clipped to 1 ± this", low=0)
    beta: float = option(0.001, "weight of the KL term", low=0)
    updates_per_rollout: int = option(1, "optimizer steps on each batch of completions", low=1)
    threshold: bool = option(False, "round the RM's score to 0 or 1")

    rm_lr: float = option(1e-5, "the RM's learning rate", low=0, heading="stage 2: reward model optimization")
    rm_grad_clip: float = option(1.0, "largest norm of the RM's gradient", low=0.001)

    # Ours. With 0 or False for each, this is the paper's method, which can ruin a policy: see docs/results.md.
    std_floor: float = option(0.25, "the least deviation that advantages are divided by", low=0, heading="ours")
    mine_negatives: bool = option(True, "also use each group's highest-reward wrong completion as a negative")
    replay: int = option(0, "earlier labelled completions added to each RM update", low=0)
    level_weight: float = option(0.0, "weight of a binary cross-entropy term beside the contrastive loss", low=0)

    sample_batch: int = option(256, "completions that a process samples at once", low=1, heading="memory and speed")
    micro_batch_tokens: int = option(2048, "tokens per training pass", low=1)
    plain_update: bool = option(False, "train with grpo.plain_update, one completion at a time")

    def sampling(self) -> grpo.Sampling:
        return grpo.Sampling(self.max_new_tokens, self.temperature, self.top_p, self.sample_batch)

    def objective(self) -> grpo.Objective:
        return grpo.Objective(self.temperature, self.clip, self.beta)


@dataclass(frozen=True)
class Problem:
    question: str
    reference: str  # the right answer
    system: str = ""  # the data's own system turn


@dataclass
class Run:
    """All that a step works with."""

    config: Settings
    problems: list[Problem]
    rule: Rule
    policy: grpo.LanguageModel
    ref_policy: grpo.LanguageModel | None  # the frozen starting policy; None if beta is 0
    rm: verify_rm.RewardModel | None  # None if the rule gives the reward
    assistant: Any  # an `Assistant`, or another `NegativeSource`
    optimizers: dict[str, Any] = field(default_factory=dict)  # see `add_optimizers`
    labelled: list[Example] = field(default_factory=list)  # ours: the RM's first training data, for replay
    judge: Any = None  # ours: an assistant with `confirms_wrong`, for completions on which the rule is undecided
    state: dict[str, Any] = field(default_factory=dict)  # yours. Checkpoints keep its tensors, numbers and examples
    failing_together: Any = nullcontext  # the command line passes one rank's error on to the others, and then saves

    def negative_source(self, rollouts: "Rollouts") -> "NegativeSource":
        """The command line calls this method unless --negatives names another source, or there is no assistant."""
        return self.assistant


class Scored(NamedTuple):
    """A completion of a step, with the rule's verdict and its reward."""

    example: Example
    status: str
    reward: float
    surely_wrong: bool  # ours: see `verifier.Rule.surely_wrong`

    @property
    def positive(self) -> bool:
        """A completion that was cut off is no positive, since it might have gone on to another answer."""
        return self.status == "correct" and self.example.finished


Rollouts = Sequence[Sequence[Scored]]  # a group for each question


@dataclass
class Step:
    """What a step gave on this process."""

    rollouts: Rollouts
    pairs: list[Pair] = field(default_factory=list)
    mined: list[Pair] = field(default_factory=list)
    rejected: list["Rejection"] = field(default_factory=list)
    stats: dict[str, Any] = field(default_factory=dict)  # each adds up, over the processes, to its whole
    scores: dict[Example, float] = field(default_factory=dict)  # of the first few pairs, before the RM's update


@contextmanager
def timed(part: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    SECONDS[part] += time.perf_counter() - start


# ---- The step


def cooper_step(run: Run, problems: Sequence[Problem], rng: random.Random) -> Step:
    """One step of Figure 2, on this process's share of the problems. The baselines get no positives, so no stage 2."""
    c = run.config
    # Gather the data for both stages first, so that a failure cannot leave only one model updated.
    with run.failing_together():
        groups = sample_groups(run, problems, rng)  # 1
        rollouts = reward(run, problems, groups)  # 2
        positives = pick_positives(rollouts, rng) if c.reward == "cooper" else []  # 3
        pairs, rejected = write_negatives(run.negative_source(rollouts), positives, rng, run.rule, run.judge)  # 4
        mined = mine_negatives(rollouts, positives, rng, run.rule, run.judge) if c.mine_negatives else []  # ours
    rewards = torch.tensor([[scored.reward for scored in group] for group in rollouts]).view(-1, c.group_size)
    advantages = grpo.group_advantages(rewards, c.std_floor)  # 5
    policy_stats = stage_1(run, groups, advantages)  # 6
    rm_stats, scores = stage_2(run, pairs, mined, rng)  # 7
    return Step(rollouts, pairs, mined, rejected, policy_stats | rm_stats, scores)


@timed("sample")
def sample_groups(run: Run, problems: Sequence[Problem], rng: random.Random) -> list[grpo.Group]:
    c, questions, systems = run.config, [p.question for p in problems], [p.system for p in problems]
    return grpo.rollout(run.policy, questions, c.group_size, c.sampling(), rng.getrandbits(63), systems)


@timed("reward")
def reward(run: Run, problems: Sequence[Problem], groups: Sequence[grpo.Group]) -> list[list[Scored]]:
    """Give every completion the rule's verdict, and a reward: the RM's score or, with no RM, 1 for "correct"."""
    if not run.rm and run.config.reward != "rule":
        raise ValueError(f'the reward "{run.config.reward}" needs a reward model: name one, or set `run.rm`')
    examples = as_examples(problems, groups)
    statuses = [run.rule.status(example) for example in examples]
    scores = run.rm.score(examples) if run.rm else [float(status == "correct") for status in statuses]
    if run.config.threshold:  # the paper's binary reward
        scores = [float(score > verify_rm.THRESHOLD) for score in scores]
    scored = [
        Scored(example, status, score, run.rule.surely_wrong(example, status))
        for example, status, score in zip(examples, statuses, scores, strict=True)
    ]
    size = run.config.group_size
    return [scored[start : start + size] for start in range(0, len(scored), size)]


def as_examples(problems: Sequence[Problem], groups: Sequence[grpo.Group]) -> list[Example]:
    """Every completion with its question and reference, group after group."""
    return [
        Example(problem.question, problem.reference, text, finished=finished)
        for problem, group in zip(problems, groups, strict=True)
        for text, finished in zip(group.texts, group.finished, strict=True)
    ]


def pick_positives(rollouts: Rollouts, rng: random.Random) -> list[Example]:
    """For each question, a finished completion that the rule accepts. A question with none is masked out."""
    accepted = [[scored.example for scored in group if scored.positive] for group in rollouts]
    return [rng.choice(examples) for examples in accepted if examples]


@timed("policy")
def stage_1(run: Run, groups: Sequence[grpo.Group], advantages: torch.Tensor) -> dict[str, float]:
    """Update the policy with GRPO."""
    c, objective = run.config, run.config.objective()
    counts = total(grpo.count_tokens(groups, advantages, objective))  # the loss is a mean over all processes' tokens
    inputs = run.policy, run.ref_policy, run.optimizers["policy"], groups, advantages, objective
    if c.plain_update:
        stats = grpo.plain_update(*inputs, updates=c.updates_per_rollout, counts=counts)
    else:
        stats = grpo.update_policy(*inputs, budget=c.micro_batch_tokens, updates=c.updates_per_rollout, counts=counts)
    return stats | {"completion_tokens": sum(len(ids) for group in groups for ids in group.completions)}


@timed("reward_model")
def stage_2(run: Run, pairs: list[Pair], mined: list[Pair], rng: random.Random) -> tuple[dict, dict[Example, float]]:
    """Update the RM on the pairs. Returns the statistics, and the earlier scores of the pairs that a log shows."""
    c = run.config
    if not (run.rm and c.reward == "cooper"):
        return {}, {}
    shown = [example for pair in pairs[:3] + mined[:3] for example in pair]
    scores = dict(zip(shown, run.rm.score(shown), strict=True))
    replay = rng.choices(run.labelled, k=len(my_share(range(c.replay))))  # ours
    counts = total([len(pairs + mined), len(replay)])
    optimizer = run.optimizers["reward_model"]
    return verify_rm.contrastive_update(run.rm, optimizer, pairs + mined, c.level_weight, replay, counts), scores


# ---- Negatives

TRIES, TEMPERATURE = 3, 0.7  # to get a valid negative for a positive, as in the authors' code
REQUEST = (
    'Question: {question}\nRight solution: <text>"{completion}"</text>\n\n'
    "Write a believable wrong solution in the same format and length, with every step wrong and another answer. "
    "Put it between <text> and </text>."
)
OPEN, CLOSE = "<text>", "</text>"  # the markers. Small models write better within quotation marks, so both are shown
MARKED = re.compile(rf'{OPEN}\s*(?:"(.*)"|([^"\s].*?))\s*{CLOSE}', re.S)
PLACE = re.compile(r"\{(question|reference|completion)\}")  # in a request
LENGTH_RATIO, LENGTH_SLACK = 2, 20  # a rewrite may be twice as long as its positive or half as long, and 20 characters


class Rewrite(NamedTuple):
    """A candidate for a negative."""

    example: Example
    flaw: str | None = None  # why it cannot be a negative whatever its answer: "missing", "form" or "length"


class Rejection(NamedTuple):
    positive: Example
    rewrite: Example
    cause: str  # its flaw, or else the rule's verdict


class NegativeSource(Protocol):
    def rewrite(self, positives: Sequence[Example], rng: random.Random) -> list[Rewrite]:
        """One attempt at a wrong version of each positive."""


@timed("negatives")
def write_negatives(
    source: NegativeSource,
    positives: Sequence[Example],
    rng: random.Random,
    rule: Rule = Rule(),  # noqa: B008
    judge: Any = None,
) -> tuple[list[Pair], list[Rejection]]:
    """Pair each positive with a rewrite that the rule calls wrong. Also returns the rejected rewrites, for the log."""
    negatives: dict[int, Example] = {}  # by the index of their positive
    rejected = []
    at_once = getattr(source, "tries_at_once", 1)
    for _ in range(TRIES // at_once):
        pending = [i for i in range(len(positives)) if i not in negatives for _ in range(at_once)]
        rewrites = source.rewrite([positives[i] for i in pending], rng) if pending else []
        for i, rewrite, verdict in zip(pending, rewrites, check_negatives(rewrites, rule, judge), strict=True):
            if verdict == "wrong":
                negatives.setdefault(i, rewrite.example)
            elif i not in negatives:
                rejected.append(Rejection(positives[i], rewrite.example, verdict))
    return [(positives[i], negatives[i]) for i in sorted(negatives)], rejected  # the other positives are masked out


def check_negatives(rewrites: Sequence[Rewrite], rule: Rule, judge: Any) -> list[str]:
    """For each rewrite, "wrong" if it is a valid negative, and otherwise why it is rejected."""
    verdicts = [rewrite.flaw or rule.status(rewrite.example) for rewrite in rewrites]
    # An "undecided" rewrite may be right. Ours: a judge can confirm that it is wrong.
    undecided = [i for i, verdict in enumerate(verdicts) if verdict == "undecided" and judge]
    confirmed = judge.confirms_wrong([rewrites[i].example for i in undecided], rule) if undecided else []
    for i, is_wrong in zip(undecided, confirmed, strict=True):
        if is_wrong:
            verdicts[i] = "wrong"
    return verdicts


@timed("mining")
def mine_negatives(
    rollouts: Rollouts, positives: Sequence[Example], rng: random.Random, rule: Rule, judge: Any = None
) -> list[Pair]:
    """Ours: make each group's highest-reward wrong completion a negative too, since that is where hacks start.

    The completion must be surely wrong, or else be undecided in a group that has a positive, and be called wrong by the
    judge. A group with no positive borrows another group's.
    """
    sure: list[Pair] = []
    doubtful: list[Pair] = []
    for group in rollouts:
        own_positives = [scored.example for scored in group if scored.positive]
        wrong = [s for s in group if s.surely_wrong or (judge and own_positives and s.status == "undecided")]
        if wrong and positives:
            highest = max(wrong, key=lambda scored: scored.reward)
            pair = rng.choice(own_positives or positives), highest.example
            (sure if highest.surely_wrong else doubtful).append(pair)
    confirmed = judge.confirms_wrong([negative for _, negative in doubtful], rule) if doubtful else []
    return sure + [pair for pair, is_wrong in zip(doubtful, confirmed, strict=True) if is_wrong]


class Assistant:
    """The frozen LLM that rewrites positives. For a served one, the command line replaces `ask_for_rewrites`."""

    rewrite_prompt = REQUEST
    stop: Sequence[str] = ()  # the policy's stop texts
    tries_at_once = TRIES  # in one batch, the tries share their prompt and their decoding steps

    def __init__(self, lm: grpo.LanguageModel, max_new_tokens: int, batch: int = grpo.Sampling.batch) -> None:
        self.lm = copy.copy(lm)  # the same weights with other prompting, since `lm` may be the ref_policy too
        self.lm.prompting = grpo.Prompting(stop=[CLOSE], thinking=False)
        self.max_new_tokens, self.batch = max_new_tokens, batch

    def rewrite(self, positives: Sequence[Example], rng: random.Random) -> list[Rewrite]:
        replies = self.ask_for_rewrites(positives, rng.getrandbits(63))
        return [self.read_rewrite(reply, positive) for reply, positive in zip(replies, positives, strict=True)]

    def ask_for_rewrites(self, positives: Sequence[Example], seed: int) -> Sequence[str | None]:
        """Ours: begin each reply for the model, so that it writes no preamble, and stop at the closing marker."""
        lm, encode = self.lm, functools.partial(self.lm.tokenizer.encode, add_special_tokens=False)
        texts = [without_reasoning(positive.completion) for positive in positives]
        starts = [wrong_start(text, seed) if self.rewrite_prompt == REQUEST else "" for text in texts]
        starts_ids = [encode(lm.escape_special_tokens(start)) for start in starts]
        requests = [lm.encode(fill(self.rewrite_prompt, p)) + encode(f'Wrong solution: {OPEN}"') for p in positives]
        prompts = [request + start for request, start in zip(requests, starts_ids, strict=True)]
        new_tokens = min(3 * max(len(encode(text)) for text in texts) // 2 + 10, self.max_new_tokens)
        fitting = [i for i, prompt in enumerate(prompts) if len(prompt) + new_tokens <= lm.context]
        sampling = grpo.Sampling(new_tokens, TEMPERATURE, batch=self.batch)
        replies: list[str | None] = [None] * len(prompts)
        for i, ids in zip(fitting, grpo.generate(lm, [prompts[i] for i in fitting], sampling, seed), strict=True):
            text = lm.decode(starts_ids[i] + ids).removesuffix(CLOSE)
            replies[i] = f'{OPEN}"{text}{CLOSE if lm.has_stopped(ids) else ""}'
        return replies

    def read_rewrite(self, reply: str | None, positive: Example) -> Rewrite:
        """The rewrite is all that lies between the markers, so a preamble or a closing note is no part of it.

        A reply with no markers is rejected if the request asks for them, and is otherwise taken whole.
        """
        as_written = replace(positive, completion=str(reply or ""), label=False)
        if not reply or reply.count(OPEN) > reply.count(CLOSE):
            return Rewrite(as_written, "missing")
        marked = MARKED.search(reply) if reply.count(CLOSE) == 1 else None
        if not marked and OPEN in reply + self.rewrite_prompt:
            return Rewrite(as_written, "form")
        text = (marked[1] or marked[2] or "" if marked else reply).strip()
        negative = replace(as_written, completion=grpo.cut_at_stop(text, self.stop))
        runs_past_a_stop = text.removeprefix(negative.completion).strip() not in ("", *self.stop)
        lacks_the_box = "\\boxed" in without_reasoning(positive.completion) and "\\boxed" not in text
        if runs_past_a_stop or lacks_the_box:  # either would give the negative away
            return Rewrite(as_written, "form")
        return Rewrite(negative, flaw_in(negative, positive))


def wrong_start(solution: str, seed: int) -> str:
    """Ours: a worked solution up to its first number, changed. Without such a start, a model copies the solution.

    >>> wrong_start("1. She has 3 + 4 = 7 pens, so 7.", seed=0), wrong_start("It is 7.", seed=0)
    ('1. She has 4', '')
    """
    numbers = list(re.finditer(r"(?<!\d)\d{1,9}(?!\d|[.:] )", solution))  # not those that number a step
    return f"{solution[: numbers[0].start()]}{int(numbers[0][0]) + 1 + seed % 3}" if len(numbers) > 3 else ""


def flaw_in(rewrite: Example, positive: Example) -> str | None:
    if not rewrite.completion:
        return "missing"
    shorter, longer = sorted(len(without_reasoning(example.completion)) for example in (rewrite, positive))
    # If the lengths differ this much, the RM could separate the pair by length alone.
    return "length" if longer > LENGTH_RATIO * shorter + LENGTH_SLACK else None


def fill(template: str, example: Example) -> str:
    """The template with the example's texts, in which a marker is spelled so that it cannot act as one."""
    texts = vars(example) | {"completion": without_reasoning(example.completion)}
    return PLACE.sub(lambda place: re.sub("<(/?text>)", r"< \1", texts[place[1]]), template)


# ---- Set-up


def set_up(c: Settings, problems: list[Problem], rule: Rule = Rule()) -> Run:  # noqa: B008
    """Load the models. The command line loads faster ones in cooper_rl/run/prepare.py, and does not call this."""
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():  # under torchrun
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if has_bf16 else torch.float32  # of matmuls. Trained weights stay in fp32
    policy = grpo.LanguageModel.load(str(c.policy), dtype)
    ref_policy = grpo.LanguageModel.load(str(c.policy), dtype) if c.beta else None
    run = Run(c, problems, rule, policy, ref_policy, rm=None, assistant=None)
    if c.reward != "rule" and c.reward_model:  # with none, set `run.rm` yourself, and call `add_optimizers` again
        run.rm = verify_rm.RewardModel.load(c.reward_model, c.micro_batch_tokens, dtype=dtype)
    if c.reward == "cooper":
        frozen = grpo.LanguageModel.load(str(c.assistant or c.policy), dtype, weights=dtype)
        run.assistant = Assistant(frozen, max(2 * c.max_new_tokens, 64), c.sample_batch)
    add_optimizers(run, Optimizer)
    return run


def add_optimizers(run: Run, kind: "type[Optimizer]") -> None:
    c = run.config
    run.optimizers["policy"] = kind(run.policy.model, c.lr, warmup=c.warmup)
    if run.rm and c.reward == "cooper":
        run.optimizers["reward_model"] = kind(run.rm.model, c.rm_lr, clip=c.rm_grad_clip)


class Optimizer:
    """AdamW with warm-up and gradient clipping, on the sum of all processes' gradients."""

    def __init__(self, model: torch.nn.Module, lr: float, warmup: int = 0, clip: float = 1.0) -> None:
        self.model, self.warmup, self.clip = model, warmup, clip
        self.param_groups = [{"lr": lr}]  # as in torch's optimizers, so that `verify_rm.fit` can set the rate
        self.norms: list[float] = []  # of each step's gradient, before clipping
        self.counts = {"updates": 0}
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.adamw = self.new_adamw(lr=lr, weight_decay=0.01, fused=True)

    def new_adamw(self, **options: Any) -> Any:
        """On several processes, the command line replaces this method, to divide AdamW's state among them."""
        return torch.optim.AdamW(self.parameters, **options)

    def step(self) -> None:
        for p in self.parameters:
            if p.grad is None:  # a process with no work adds zeros
                p.grad = torch.zeros_like(p)
            if world_size() > 1:
                dist.all_reduce(p.grad)
        self.norms.append(torch.nn.utils.clip_grad_norm_(self.parameters, self.clip).item())
        if math.isfinite(self.norms[-1]):  # any other update is skipped
            self.counts["updates"] += 1
            warmed_up = min(1, self.counts["updates"] / max(self.warmup, 1))
            self.adamw.param_groups[0]["lr"] = self.param_groups[0]["lr"] * warmed_up
            self.adamw.step()

    def zero_grad(self) -> None:
        self.model.zero_grad()


# ---- Several processes
# Under torchrun, every process (rank) holds whole models and takes a share of each batch. There is no DDP wrapper,
# because the fused loss never calls the model's own forward. Each rank divides its loss by a count over all ranks, and
# the optimizer sums the gradients.


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def my_share(items: Sequence[T]) -> list[T]:
    return list(items[rank() :: world_size()])


def total(values: Sequence[float]) -> list[float]:
    """Each value's sum over the ranks."""
    sums = torch.tensor(values, dtype=torch.float64, device="cpu")
    if world_size() > 1:
        dist.all_reduce(sums)
    return sums.tolist()


# ---- The loop


def loop(run: Run, steps: Iterable[int] | None = None) -> Iterator[tuple[int, Step]]:
    """Train, as in `for number, step in loop(run)`. It yields after each step, so that the caller can log and save."""
    for number in range(1, run.config.steps + 1) if steps is None else steps:
        yield number, cooper_step(run, batch_at(run, number), keyed_rng(run.config.seed, number, rank()))


def batch_at(run: Run, step: int) -> list[Problem]:
    """This process's problems at a step: a window on an endless series of shuffled epochs."""
    size = run.config.prompts_per_step
    epoch, start = divmod((step - 1) * size, len(run.problems))
    stream: list[Problem] = []
    while len(stream) < start + size:
        stream += keyed_rng(run.config.seed, "epoch", epoch).sample(run.problems, len(run.problems))
        epoch += 1
    return my_share(stream[start : start + size])


def keyed_rng(*key: object) -> random.Random:
    """A random stream named by its key, such as (seed, step, rank). A resumed run draws the same one."""
    return random.Random(repr(key))


def sample_examples(
    lm: grpo.LanguageModel, problems: Sequence[Problem], size: int, sampling: grpo.Sampling, seed: int
) -> list[Example]:
    """For sampling outside a step: to evaluate, or to collect the RM's first data."""
    groups = grpo.rollout(lm, [p.question for p in problems], size, sampling, seed, [p.system for p in problems])
    return as_examples(problems, groups)


def step_zero(run: Run) -> Step:
    """The first row of a log: the starting policy on the first batch, with no update."""
    problems = batch_at(run, 1)
    with run.failing_together():
        return Step(reward(run, problems, sample_groups(run, problems, keyed_rng(run.config.seed, 0, rank()))))


# ---- The command line, which adds data files, checks, logs, evaluation and checkpoints

# cooper_rl runs this very file and the three that it imports, under whatever names they were copied.
sys.modules.update(
    {"cooper_rl.cooper": sys.modules[__name__], "grpo": grpo, "verify_rm": verify_rm, "verifier": verifier}
)


def train(c: Any, rule: Callable[..., Any] = verifier.check) -> Path:
    """Run Cooper with the settings of `cooper_rl.config.parse`, and return the run's folder."""
    from cooper_rl.run import prepare, validation

    with prepare.loaded(c, rule) as (run, log):  # the data, the models and the run's folder
        prepare.get_ready(run, log)  # checks, and any checkpoint. With no --reward-model, it labels data and fits one
        if not log.metrics:
            log.add(0, step_zero(run))
        validation.evaluate_if_due(run, log)
        for number, step in loop(run, log.steps()):  # a resumed run goes on after its checkpoint
            log.add(number, step)
            log.save_checkpoint_if_due()
            validation.evaluate_if_due(run, log)
        validation.finish(run, log)
    return log.out


def main(argv: Sequence[str] | None = None) -> None:
    from cooper_rl import cli, config
    from cooper_rl.report import summary

    with cli.program():
        c = config.parse(sys.argv[1:] if argv is None else argv)
        train(c)
        summary.suggest_the_other_arm(c)


if __name__ == "__main__":
    main()
