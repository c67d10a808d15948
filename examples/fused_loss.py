"""The fused GRPO loss in a plain PyTorch loop. Put kernels/grpo_loss.py beside this file and run it.

The "language model" is an embedding and a head, and it is rewarded for answering token t with t + 1.
"""

import torch
from grpo_loss import Objective, Tokens, grpo_loss

torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
vocab, group_size = 20, 16
body, head = torch.nn.Embedding(vocab, 32), torch.nn.Linear(32, vocab, bias=False)
optimizer = torch.optim.AdamW([*body.parameters(), *head.parameters()], lr=0.02)
prompts = torch.arange(vocab).repeat_interleave(group_size)

for step in range(41):
    hidden = body(prompts)  # [tokens, 32]; with a transformer, its last hidden states
    with torch.no_grad():
        answers = head(hidden).softmax(-1).multinomial(1)[:, 0]
        rewards = (answers == (prompts + 1) % vocab).float().view(vocab, group_size)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    grpo_loss(hidden, head.weight, Tokens(answers, advantages.flatten()), Objective(beta=0)).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        print(f"step {step} reward {rewards.mean():.2f}")
