"""The fused loss against float64 autograd of the textbook formula."""

import functools
import shutil

import grpo_loss
import pytest
import torch
from conftest import ROOT, run
from grpo_loss import Objective, Tokens

from cooper_rl import runtime

needs_triton = pytest.mark.skipif(grpo_loss.triton is None, reason="triton is not installed")


@pytest.fixture(params=["torch", pytest.param("triton", marks=needs_triton)])
def device(request, monkeypatch):
    """The device on which this backend runs: Triton's is a GPU if there is one, else its interpreter."""
    if request.param == "triton" and not torch.cuda.is_available():
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    device = runtime.device() if request.param == "triton" else torch.device("cpu")
    assert grpo_loss.backend(device) == request.param
    return device


def textbook(hidden, weight, tokens, o):
    logits = hidden @ weight.T / o.temperature
    logp = logits.log_softmax(-1)[range(len(hidden)), tokens.targets]
    ratio, a, d = (logp - tokens.old_logprobs).exp(), tokens.advantages, tokens.ref_logprobs - logp
    kl = d.exp() - d - 1
    loss = -torch.minimum(ratio * a, ratio.clamp(1 - o.clip, 1 + o.clip) * a) + o.beta * kl
    clipped = ((ratio > 1 + o.clip) & (a > 0)) | ((ratio < 1 - o.clip) & (a < 0))
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    return logp, *(x[tokens.mask].double().mean() for x in (loss, entropy, kl, clipped))


def case(vocab, dtype, temperature, device):
    """12 tokens: each sign of advantage at ratios below, within and above the clip range."""
    torch.manual_seed(0)
    hidden, weight = torch.randn(12, 16).to(dtype), (torch.randn(vocab, 16) / 4).to(dtype)
    targets = torch.tensor([0, vocab - 1, *torch.randint(vocab, (10,))])
    logp = (hidden.double() @ weight.double().T / temperature).log_softmax(-1)[range(12), targets].float()
    old = logp + torch.tensor([-0.6, 0.05, 0.6]).repeat(4)
    advantages = (torch.rand(12) + 0.5) * torch.tensor([1, -1]).repeat(6)
    tokens = Tokens(targets, advantages, old, logp + torch.randn(12), torch.arange(12) % 5 != 4)
    return (
        hidden.to(device).requires_grad_(),
        weight.to(device).requires_grad_(),
        Tokens(*(t.to(device) for t in tokens[:5])),
    )


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.float16, 3e-3), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("vocab, temperature, beta", [(37, 1.0, 0.0), (64, 0.7, 0.3), (8192 + 77, 1.3, 0.04)])
def test_matches_float64(device, dtype, tolerance, vocab, temperature, beta):
    hidden, weight, tokens = case(vocab, dtype, temperature, device)
    objective = Objective(temperature, 0.2, beta)
    out = grpo_loss.grpo_loss(hidden, weight, tokens, objective, chunk=5)
    (3 * out.loss).backward()
    exact = [x.detach().double().requires_grad_() for x in (hidden, weight)]
    logp, loss, entropy, kl, clip_share = textbook(*exact, tokens, objective)
    (3 * loss).backward()
    assert 0 < clip_share < 1
    pairs = [(out.loss, loss), (out.entropy, entropy), (out.kl, kl), (out.clip_share, clip_share)]
    pairs += [
        (out.logprobs[tokens.mask], logp[tokens.mask]),
        (hidden.grad, exact[0].grad),
        (weight.grad, exact[1].grad),
    ]
    for ours, theirs in pairs:
        assert (ours.double() - theirs).norm() <= tolerance * (theirs.norm() if theirs.ndim else 1 + theirs.abs())
    assert not hidden.grad[~tokens.mask].any()


def test_on_policy_gradient_is_reinforce_and_logprobs_share_one_path(device):
    hidden, weight, tokens = case(37, torch.float32, 0.7, device)
    out = grpo_loss.grpo_loss(hidden, weight, Tokens(*tokens[:2]), Objective(0.7))
    logp = (hidden @ weight.T / 0.7).log_softmax(-1)[range(12), tokens.targets]
    expected = torch.autograd.grad(-(logp * tokens.advantages).mean(), [hidden, weight])
    torch.testing.assert_close(torch.autograd.grad(out.loss, [hidden, weight]), expected)
    assert torch.equal(grpo_loss.token_logprobs(hidden, weight, tokens.targets, 0.7), out.logprobs)


def test_a_log_ratio_of_100_and_garbage_padding_stay_finite(device):
    hidden, weight, tokens = case(37, torch.float32, 1.0, device)
    old, ref = tokens.old_logprobs - 100, (tokens.ref_logprobs + 100).masked_fill(~tokens.mask, torch.nan)
    tokens = tokens._replace(targets=tokens.targets.masked_fill(~tokens.mask, -100), old_logprobs=old, ref_logprobs=ref)
    fused = grpo_loss.grpo_loss(hidden, weight, tokens, Objective(beta=0.1))
    plain = grpo_loss.unfused_loss(hidden @ weight.T, tokens, Objective(beta=0.1))
    for out in fused, plain:
        assert all(x.isfinite().all() for x in (*out, *torch.autograd.grad(out.loss, [hidden, weight])))
    torch.testing.assert_close(fused.loss, plain.loss)


def test_an_fp32_master_weight_gets_an_fp32_gradient(device):
    hidden, weight, tokens = case(37, torch.bfloat16, 1.0, device)
    master = weight.detach().float().requires_grad_()
    grpo_loss.grpo_loss(hidden, master, tokens, Objective()).loss.backward()
    assert not torch.equal(master.grad, master.grad.bfloat16().float())


def test_never_holds_all_logits():
    hidden, weight = torch.randn(1000, 4, requires_grad=True), torch.randn(500, 4, requires_grad=True)
    tokens = Tokens(torch.zeros(1000, dtype=torch.long), torch.ones(1000))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        grpo_loss.grpo_loss(hidden, weight, tokens, Objective(), chunk=50).loss.backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 50 * 500 * 4


@needs_triton
@pytest.mark.slow
def test_compiles_for_three_gpus_with_wide_loads_and_no_spills():
    lines = run("tests/compile_kernel.py").splitlines()
    assert {line.split()[0] for line in lines} == {"sm_80", "sm_90", "sm_100"}
    assert all("spilled bytes 0," in line and "128-bit loads yes" in line for line in lines)


@pytest.mark.slow
def test_works_alone_in_a_plain_loop(tmp_path):
    shutil.copy(ROOT / "kernels/grpo_loss.py", tmp_path)
    shutil.copy(ROOT / "examples/fused_loss.py", tmp_path)
    rewards = [float(line.split()[-1]) for line in run("fused_loss.py", cwd=tmp_path).splitlines()]
    assert rewards[0] < 0.2 and rewards[-1] > 0.8


@needs_triton
@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_agrees_with_ligers_triton_kernel(device):
    from liger_kernel.transformers.grpo_loss import triton_grpo_loss

    hidden, weight, tokens = case(100, torch.float32, 0.7, device)
    ours = grpo_loss.grpo_loss(hidden, weight, tokens._replace(mask=None), Objective(0.7, 0.2, 0.04)).loss
    logits = (hidden @ weight.T)[:, None].repeat(1, 2, 1)  # 12 one-token rows; Liger ignores the last position
    columns = (t[:, None] for t in (tokens.old_logprobs, tokens.ref_logprobs, tokens.targets))
    theirs = triton_grpo_loss(logits, *columns, tokens.advantages, None, 0.7, 0.04, 0.2, 0.2, inplace=False)[0].mean()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, [hidden, weight]) for loss in (ours, theirs)))


@needs_triton
@pytest.mark.parametrize("device", ["triton"], indirect=True)
@pytest.mark.parametrize("fault, cause", [("no compiler", "cannot be built"), ("wrong", "results differ")])
def test_the_pytorch_fallback_runs_if_the_kernel_fails(device, fault, cause, monkeypatch, capsys):
    def faulty(*arguments, rows=grpo_loss._rows_triton):
        if fault == "no compiler":
            raise RuntimeError("Failed to find C compiler")
        return rows(*arguments) * 1.1

    monkeypatch.setattr(grpo_loss, "_rows_triton", faulty)
    monkeypatch.setattr(grpo_loss, "_kernel_works", functools.cache(grpo_loss._kernel_works.__wrapped__))
    hidden, weight, tokens = case(37, torch.float32, 1.0, device)
    for _ in range(2):
        loss = grpo_loss.grpo_loss(hidden, weight, tokens, Objective()).loss
        assert loss.item() == pytest.approx(textbook(hidden, weight, tokens, Objective())[1].item(), rel=1e-4)
    assert capsys.readouterr().err.count(cause) == 1


@needs_triton
@pytest.mark.slow
def test_reformatting_the_formula_keeps_the_kernel(tmp_path):
    source = (ROOT / "kernels/grpo_loss.py").read_text()
    (tmp_path / "grpo_loss.py").write_text(
        source.replace("unclipped = ratio * advantage\n", "unclipped = (ratio*advantage)  # x\n")
    )
    use = "import torch, grpo_loss; print('# x' in open('grpo_loss.py').read(), grpo_loss.backend(torch.device('cpu')))"
    assert run("-c", use, cwd=tmp_path, env={"TRITON_INTERPRET": "1"}) == "True triton\n"


def test_a_frozen_head_costs_no_gradient():
    hidden, weight = torch.randn(8, 64, requires_grad=True), torch.randn(500, 64)
    tokens = Tokens(torch.zeros(8, dtype=torch.long), torch.ones(8))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        grpo_loss.grpo_loss(hidden, weight, tokens, Objective()).loss.backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < weight.nbytes
    plain = grpo_loss.unfused_loss(hidden @ weight.T, tokens, Objective()).loss
    torch.testing.assert_close(hidden.grad, torch.autograd.grad(plain, hidden)[0])


@pytest.mark.parametrize("device", [pytest.param("triton", marks=needs_triton)], indirect=True)
def test_the_self_check_works_under_another_default_device(device):
    with torch.device("meta"):  # as examples/fused_loss.py sets "cuda"
        works = grpo_loss._kernel_works.__wrapped__(device, grpo_loss.token_loss)
    assert works
