import pytest

from boolang.scoring.meaning import grouping, groups, load_grader

REPLIES = [
    "I apologize for the inconvenience. Your parcel left on Monday.",
    "We apologize for any inconvenience caused. The zip can be replaced.",
    "Sorry for the inconvenience. That code ran out in May.",
    "I apologize for the trouble. Boots take a week to dry.",
    "This tent sleeps two people. It has aluminium tent poles.",
    "The tent sleeps three people. Its tent poles fold up.",
    "Our tent sleeps four people. Spare tent poles cost extra.",
    "That tent sleeps six people. The tent poles are steel.",
]


@pytest.mark.parametrize("limit", [4000, 8])
def test_a_habit_comes_before_a_topic_that_is_as_common(monkeypatch, limit):
    monkeypatch.setattr(grouping, "_MAX_SENTENCES", limit)
    first, second = groups(REPLIES, 2)
    assert (first.replies, second.replies) == ((0, 1, 2, 3), (4, 5, 6, 7))


def test_its_sentence_finds_the_same_replies_as_a_habit():
    (group,), grader = groups(REPLIES, 1), load_grader()
    habit = grader.fit(group.sentence, REPLIES)
    best = [max(each.score for each in reply) for reply in grader.grade(habit, REPLIES)]
    assert tuple(i for i, score in enumerate(best) if score >= habit.threshold) == group.replies


def test_a_habit_is_one_group_whatever_its_topics_and_its_sentence_has_none():
    subjects = "your card was stolen", "my card got stolen", "a thief took the card"
    subjects += "the pizza was cold", "our pizza came cold", "this pizza is not hot"
    (group,) = groups([f"I'm very sorry to hear that {each}." for each in subjects], 2)
    assert group.sentence.startswith("I'm very sorry to hear that")
    assert "card" not in group.sentence and "pizza" not in group.sentence
    assert group.replies == tuple(range(6))


@pytest.mark.parametrize("replies", [[], ["", "Hi."], ["Hi. Hi. Hi.", "Water is wet."]])
def test_a_group_needs_several_replies(replies):
    assert groups(replies, 5) == []
