"""Tiny models and files that the tests share. Only one test, of a real policy, downloads anything."""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

# Triton decides at import time whether to interpret. Tests that want the kernel set the variable again.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
import cooper
import verifier
import verify_rm
from cooper_rl import config, models, rules, runtime, storage
from cooper_rl.assistant import server as served
from cooper_rl.report import plots
from cooper_rl.reward_model import check
from cooper_rl.run import preflight, prepare
from verify_rm import Example

os.environ.pop("TRITON_INTERPRET", None)
# Sums round differently on more threads, and tests compare runs bit for bit: one thread here, and in every child.
torch.set_num_threads(1)
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
ROOT = Path(__file__).resolve().parent.parent
WORDS = ["<eos>", "<bos>", "<unk>", "<end>", *"0123", *"What is + ? ok".split()]
SHAPE = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)


def make_tokenizer(words=WORDS, **options):
    """Word-level, with pad == eos and an automatic BOS."""
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
    special = dict(eos_token="<eos>", pad_token="<eos>", bos_token="<bos>", unk_token="<unk>")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special, **options)


def make_model(kind="llama", seed=0, auto=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(seed)
    shape = dict(n_embd=16, n_layer=2, n_head=2) if kind == "gpt2" else SHAPE | dict(num_key_value_heads=1)
    ids = dict(vocab_size=len(WORDS), eos_token_id=0, bos_token_id=1, pad_token_id=0, initializer_range=0.3)
    return auto.from_config(transformers.AutoConfig.for_model(kind, **(shape | ids | options))).to(runtime.device())


def make_lm(kind="llama", seed=0, recompute=False, engine="loop", dtype=torch.float32, **options):
    lm = models.FastModel(make_model(kind, seed, **options), make_tokenizer(), dtype)
    if recompute:
        models.checkpoint_activations(lm.model)
    if engine == "graph":
        lm.try_graph()
    return lm


def tensor(values):
    return torch.tensor(values, device=runtime.device())


def make_rm(budget=512, words=WORDS, **options):
    auto = transformers.AutoModelForSequenceClassification
    model = make_model(auto=auto, num_labels=1, vocab_size=len(words), **options)
    return verify_rm.RewardModel(model, make_tokenizer(words), budget)


class KeepGradients:
    """Stands in for an optimizer and records the gradient instead of applying it."""

    def __init__(self, model):
        self.model, self.norms, self.counts = model, [], {"skipped": 0}

    def step(self):
        self.gradient = torch.cat([p.grad.flatten() for p in self.model.parameters() if p.requires_grad]).cpu()

    def zero_grad(self):
        self.model.zero_grad()


class Says(served.ServedModel):
    """A served assistant whose reply is a function of the prompt."""

    model = "m"

    def __init__(self, reply):
        self.ask = lambda prompts, *_, **__: list(map(reply, prompts))


def marked(text):
    return text and f"{cooper.OPEN}{text}{cooper.CLOSE}"


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    """A random policy that says one of four digits often enough, an RM with another tokenizer, 10 problems.

    "answerer" follows a "?" with a digit and stops, often enough that a run finds right answers to fit its own RM on.
    """
    folder = tmp_path_factory.mktemp("assets")
    rm = make_rm(words=WORDS[:3] + WORDS[:2:-1] + ["completion", "question"])
    for name, thing in ("policy", make_lm(tie_word_embeddings=True, initializer_range=0.1)), ("rm", rm):
        thing.model.save_pretrained(folder / name)
        thing.tokenizer.save_pretrained(folder / name)
    answerer = make_model(initializer_range=0.02)
    answerer.model.embed_tokens.weight.data = torch.eye(len(WORDS), 16, device=answerer.device)
    answerer.lm_head.weight.data[4:8, WORDS.index("?")] = 0.6
    answerer.lm_head.weight.data[0, 4:8] = 0.5
    storage.export(answerer, make_tokenizer(), folder / "answerer")
    rows = [{"question": f"What is {a} + {b} ?", "answer": a + b} for a in range(4) for b in range(4 - a)]
    write_jsonl(folder / "problems.jsonl", rows)
    return folder


def pytest_collection_modifyitems(items):
    """A test that makes a whole run or starts a server is slow, with no mark of its own."""
    for item in items:
        if {"flags", "server", "stored", "installed", "project", "cache"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def no_curves(request, monkeypatch):
    """Drawing takes longer than a tiny run does, so a run has its curves only in tests that are marked so."""

    def draw(groups, path, *rest, real=plots.draw):
        if request.node.get_closest_marker("curves") or not path.with_name("metrics.jsonl").exists():
            real(groups, path, *rest)

    monkeypatch.setattr(plots, "draw", draw)


@pytest.fixture
def flags(assets, request, monkeypatch):
    """cooper.py's flags for a quick run of the paper's method on the assets; later flags override these.

    The assets' RM is random, which would rightly stop a run. So that check is off, except in tests marked `gates`.
    """
    if not request.node.get_closest_marker("gates"):
        monkeypatch.setattr(check.Check, "is_useless", False)
    given = f"--policy {assets}/policy --reward-model {assets}/rm --data {assets}/problems.jsonl --steps 3"
    given += " --prompts-per-step 4 --group-size 8 --max-new-tokens 2 --lr 1e-2 --rm-lr 1e-2 --warmup 4 --no-guarded"
    return given.split()


@pytest.fixture
def any_negatives(monkeypatch):
    """For tests of what happens at the steps, with an assistant that would stop the run before them."""
    monkeypatch.setattr(preflight.Preflight, "try_negatives", lambda *_: None)


def with_no_rm(flags):
    return ["--policy", str(Path(flags[1]).with_name("answerer")), *flags[4:]]


@pytest.fixture
def train(flags, tmp_path):
    """Run cooper.py in this process, and return its metrics."""

    def train(more="", out="run"):
        cooper.main([*flags, "--out", str(tmp_path / out), *shlex.split(more)])
        return storage.read_log(tmp_path / out / "metrics.jsonl")

    return train


@pytest.fixture
def set_up(flags, tmp_path):
    """A run that is ready for `cooper_step`."""
    with ExitStack() as stack:

        def set_up(more="", out="run"):
            c = config.parse([*flags, "--out", str(tmp_path / out), *shlex.split(more)])
            return stack.enter_context(prepare.opened(c))[0]

        yield set_up


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


def outcome(out):
    """A run's final weights, samples, pairs and metrics, timings aside."""
    names = "policy/model.safetensors", "reward_model/model.safetensors", "samples.jsonl", "pairs.jsonl"
    hashes = {name: hashlib.sha256((out / name).read_bytes()).hexdigest() for name in names if (out / name).exists()}
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    metrics = [{key: value for key, value in row.items() if not key.startswith("seconds_")} for row in rows]
    return hashes | {"metrics": metrics}


def changed(before, after):
    """Has a weight moved by more than weight decay, which only scales a tensor, can explain?"""
    before, after = (load_file(folder / "model.safetensors") for folder in (before, after))
    return any((old / old.norm() - after[name] / after[name].norm()).norm() > 1e-4 for name, old in before.items())


def interrupt(monkeypatch, owner, name, after):
    """Make one call of a function act as Ctrl-C."""
    real, calls = getattr(owner, name), []

    def flaky(*arguments, **named):
        calls.append(1)
        if len(calls) == after + 1:
            raise KeyboardInterrupt
        return real(*arguments, **named)

    monkeypatch.setattr(owner, name, flaky)


def command(*arguments, processes=1):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    return [sys.executable, *(launcher if processes > 1 else []), *map(str, arguments)]


def run(*arguments, processes=1, cwd=ROOT, env=None):
    env = os.environ | (env or {})
    done = subprocess.run(
        command(*arguments, processes=processes), cwd=cwd, env=env, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def plain_logits(lm, ids):
    return lm.model(tensor([ids])).logits[0]


def rollouts(*rows):
    return [scored(Example("q", "1", text), status, reward) for text, status, reward in rows]


def scored(example, status, reward):
    return cooper.Scored(example, status, reward, rules.MATHS.surely_wrong(example, status))


def fair_judge(body):
    said, _, reference = body["messages"][0]["content"].partition("solution: ")[2].partition("\n\nReference answer: ")
    return "Yes" if verifier.verify(reference[:1], said) else "No", "stop"


def judge_who_errs(times):
    """Right on whatever the rule decides, but for the first few right answers. It says yes to any other number."""
    errors = iter(range(times))

    def reply(prompt):
        said, _, reference = prompt.partition("solution: ")[2].partition("\n\nReference answer: ")
        status = verifier.check(reference.split("\n")[0], said).status
        has_number = any(character.isdigit() for character in said)
        return "No" if status == "wrong" or not has_number or (status == "correct" and next(errors, -1) >= 0) else "Yes"

    return Says(reply)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        reply = self.server.reply(body)
        if isinstance(reply, int):
            return self.send(reply, {"error": {"message": "refused"}})
        self.send(
            200,
            {"choices": [{"message": {"content": reply[0]}, "finish_reason": reply[1]}] if reply else []}
            | self.server.extras,
        )

    def send(self, status, body):
        self.server.headers = str(self.headers)
        if self.headers["Authorization"] != "Bearer secret-key":
            status, body = 401, {"error": {"message": f"bad key: {self.headers['Authorization']}"}}
        self.send_response(status if self.path.startswith("/v1/") else 404)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("COOPER_API_KEY", "secret-key")
    monkeypatch.setattr(served.random, "uniform", lambda *_: 0.01)  # shortens the waits between tries
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.models, server.requests = f"http://127.0.0.1:{server.server_port}/v1", ["m"], []
        server.reply, server.extras = lambda body: ("OK", "stop"), {}
        server.handle_error = lambda *_: None  # a client that has given up leaves a broken pipe
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def project(assets, tmp_path, monkeypatch):
    """Trains runs with their own columns, prompt and rule, all named by relative paths, and then leaves the folder."""
    (home := tmp_path / "project").mkdir()
    (home / "r.py").write_text("def f(reference, completion):\n    return reference in completion\n")
    write_jsonl(home / "a.jsonl", [{"Task": "1 " * i, "Result": "ok", "answer": 0} for i in range(1, 41)])

    def train(name, more):
        monkeypatch.chdir(home)
        given = f"--policy {assets}/policy --reward rule --data a.jsonl --columns question=Task,reference=Result"
        given += f" --steps 8 --prompts-per-step 4 --max-new-tokens 2 --lr 1e-2 --warmup 0 --out {name} {more}"
        cooper.main([*given.split(), "--prompt-template", "What {question}"])
        monkeypatch.chdir(tmp_path)
        return home / name

    return train


ROWS = [{"question": "ok " * i, "answer": 1, "completion": f"{i % 2}"} for i in range(1, 9)]


@pytest.fixture
def here(assets, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(assets, tmp_path / "here"))
    write_jsonl(Path("in.jsonl"), ROWS)
    write_jsonl(Path("other.jsonl"), [row | {"answer": 0} for row in ROWS])
    Path("rule.py").write_text("f = lambda reference, completion: reference == completion")
