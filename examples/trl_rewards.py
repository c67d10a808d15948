"""The whole of Cooper inside TRL's GRPOTrainer, on one process. TRL does stage 1, and the reward function stage 2.

python examples/trl_rewards.py POLICY REWARD_MODEL PROBLEMS OUT [ASSISTANT]      (after `pip install . trl`)
"""

import random
import sys
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

import verifier
import verify_rm
from cooper_rl import assistant, cooper, data, extensions, storage

STEPS, MAX_NEW_TOKENS = 2, 32  # a quick trial; the authors' example has 512 tokens
QUESTIONS, GROUP_SIZE = 16, 4  # stage 2 gets at most one pair for each question, so a step needs many questions
policy, reward_model, problems, out, *assistant_name = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(policy)
source = assistant.load(assistant_name[0], 2 * MAX_NEW_TOKENS) if assistant_name else extensions.NumberEditor()
rm = verify_rm.RewardModel.load(reward_model)
optimizer, rng = torch.optim.AdamW(rm.model.parameters(), lr=1e-5), random.Random(0)


def rm_reward(question: list, reference: list, completions: list, completion_ids: list, **_: Any) -> list[float]:
    texts = [c if isinstance(c, str) else c[-1]["content"] for c in completions]  # plain, or a chat
    examples = list(map(verify_rm.Example, question, reference, texts))
    scores = rm.score(examples)  # the policy gets the scores from before the RM's update
    if trainer.model.training:  # evaluation never trains the RM
        stage_2([e for e, ids in zip(examples, completion_ids, strict=True) if ids[-1] == tokenizer.eos_token_id])
    return scores


def stage_2(finished: list[verify_rm.Example]) -> None:
    accepted = [e for e in finished if verifier.verify(e.reference, e.completion, e.question)]
    rng.shuffle(accepted)
    positives = list({e.question: e for e in accepted}.values())  # a random one for each question
    pairs, _rejected = cooper.write_negatives(source, positives, rng)
    with torch.enable_grad():
        print("stage 2:", verify_rm.contrastive_update(rm, optimizer, pairs))


def as_dataset(rows: list[data.Problem]) -> datasets.Dataset:
    prompts = [[{"role": "user", "content": p.question}] if tokenizer.chat_template else p.question for p in rows]
    columns = {"prompt": prompts, "question": [p.question for p in rows], "reference": [p.reference for p in rows]}
    return datasets.Dataset.from_dict(columns)


training, held_out = map(as_dataset, data.split_by_question(data.load_problems(problems, split="train"), 0.01, seed=0))
settings = trl.GRPOConfig(
    out,
    max_steps=STEPS,
    max_completion_length=MAX_NEW_TOKENS,
    num_generations=GROUP_SIZE,
    per_device_train_batch_size=GROUP_SIZE,
    gradient_accumulation_steps=QUESTIONS,  # TRL samples and rewards all of these at once
    logging_steps=1,
    use_cpu=not torch.cuda.is_available(),
)
trainer = trl.GRPOTrainer(policy, rm_reward, settings, training, held_out, tokenizer)
trainer.train()
trainer.evaluate()
storage.export(rm.model, rm.tokenizer, Path(out, "reward_model"))
