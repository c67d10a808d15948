"""The other sources of negatives, and mining."""

import random
import re

import pytest
from conftest import Says, rollouts, scored

import cooper
import verifier
from cooper_rl import extensions, rules, storage
from cooper_rl.rules import Rule
from verify_rm import Example

POSITIVE = Example("What is 3 + 4?", "7", "3 + 4 = 7. The answer is 7.")


def test_the_number_editor_writes_varied_wrong_solutions():
    negatives = [n for _, n in cooper.write_negatives(extensions.NumberEditor(), [POSITIVE] * 50, random.Random(0))[0]]
    assert len(negatives) > 45 and len(set(negatives)) > 10
    assert {verifier.check("7", n.completion).status for n in negatives} == {"wrong"}
    assert not cooper.write_negatives(extensions.NumberEditor(), [Example("Is it?", "yes", "yes")], random.Random(0))[0]


def test_mining_takes_the_highest_reward_wrong_answer_and_spares_the_rules_blind_spots():
    mixed = rollouts(("a", "correct", 0.5), ("b", "wrong", 0.2), ("c", "wrong", 0.7), ("d", "undecided", 0.9))
    cut_off = scored(Example("q", "1", "g", finished=False), "undecided", 1.0)
    groups = [mixed, mixed[:3], rollouts(("e", "wrong", 0.1)), rollouts(("f", "undecided", 1.0)), [cut_off]]
    pairs = cooper.mine_negatives(groups, [mixed[0].example], random.Random(0), rules.MATHS)
    assert [p.completion + n.completion for p, n in pairs] == ["ac", "ac", "ae", "ag"]


@pytest.mark.parametrize("reply, mined", [("No", "wu"), ("Yes", "w"), ("Hard to say", "w"), (None, "w")])
def test_an_assistant_settles_undecided_answers_before_they_are_mined(reply, mined):
    class Judge(Says):
        def __init__(self, _):
            pass

        def ask(self, prompts, temperature, seed):
            assert len(prompts) == 1 and "solution: u" in prompts[0]
            self.failures += reply is None
            return [reply]

    groups = [rollouts(("a", "correct", 0.5), (status[0], status, 0.9)) for status in ("undecided", "wrong")]
    pairs = cooper.mine_negatives(groups, [groups[0][0].example], random.Random(0), Rule(lambda *_: None), Judge(None))
    assert "".join(negative.completion for _, negative in pairs) == mined


def test_the_policys_own_negative_is_a_wrong_completion_of_the_same_question():
    mine = rollouts(("1", "correct", 0.9), ("2", "wrong", 0.1), ("hm", "undecided", 0.5))
    others = [scored(Example("r", "1", "1"), "correct", 0.9)], [scored(Example("s", "1", "3"), "wrong", 0.9)]
    source = extensions.OwnCompletions([mine, *others])
    pairs, _ = cooper.write_negatives(source, [mine[0].example, others[0][0].example], random.Random(0))
    assert pairs == [(mine[0].example, mine[1].example)]


def test_without_garbling_only_numbers_change():
    pairs, _ = cooper.write_negatives(extensions.NumberEditor(garble=False), [POSITIVE] * 50, random.Random(0))
    assert {re.sub(r"\d+", "N", negative.completion) for _, negative in pairs} == {"N + N = N. The answer is N."}


def test_a_run_takes_its_negatives_from_the_source_that_it_names(train, tmp_path):
    train("--negatives policy --group-size 256 --steps 1")
    assert {row["source"] for row in storage.read_log(tmp_path / "run/pairs.jsonl")} == {"policy"}
