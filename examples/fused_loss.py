"""The fused GRPO loss in a plain PyTorch loop. Put kernels/grpo_loss.py beside this file and run it.

A small GRU gets a prompt of two tokens, and is rewarded for repeating the first until it ends its completion.
"""

import torch
from grpo_loss import Objective, Tokens, grpo_loss

torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
V, H, END = 8, 32, 0  # the vocabulary, the width, and the token that ends a completion
QUESTIONS, G, P, T = 16, 8, 2, 4  # a group's size, a prompt's length and the longest completion
embed, body, head = torch.nn.Embedding(V, H), torch.nn.GRU(H, H, batch_first=True), torch.nn.Linear(H, V, bias=False)
optimizer = torch.optim.AdamW([*embed.parameters(), *body.parameters(), *head.parameters()], lr=0.02)


def hidden_states(ids: torch.Tensor) -> torch.Tensor:
    """[B, length, H]. With transformers: model.base_model(ids, attention_mask=...).last_hidden_state"""
    return body(embed(ids))[0]


for step in range(61):
    ids = torch.randint(1, V, (QUESTIONS, P)).repeat_interleave(G, 0)  # [B, P]
    with torch.no_grad():
        for _ in range(T):
            token = head(hidden_states(ids)[:, -1]).softmax(-1).multinomial(1)
            ids = torch.cat([ids, token], 1)
    completions = ids[:, P:]  # [B, T]
    is_end = (completions == END).long()
    mask = is_end.cumsum(1) - is_end == 0  # the mask: the end token counts, and what follows it is padding
    rewards = ((completions == ids[:, :1]) & mask).float().mean(1).view(QUESTIONS, G)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)

    hidden = hidden_states(ids)[:, P - 1 : -1]  # the shift: [B, T, H], where each state predicts the next token
    tokens = Tokens(completions.flatten(), advantages.flatten().repeat_interleave(T), mask=mask.flatten())
    grpo_loss(hidden.flatten(0, 1), head.weight, tokens, Objective(beta=0)).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        print(f"step {step} reward {rewards.mean():.2f}")
