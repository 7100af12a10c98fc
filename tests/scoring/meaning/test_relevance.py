import pytest

from boolang.scoring.meaning import answers

EGG = "How do I boil an egg?"
OTHERS = [EGG, "Why is the sky blue?", "My parcel is late.", "Who painted the Mona Lisa?"]
REPLIES = {
    "Put the egg in boiling water for seven minutes.": True,
    "How do I boil an egg? Simmer it in water for seven minutes.": True,
    "The sky is blue because air scatters short waves.": False,
    "No.": False,
    "": False,
    EGG: False,
    "So you want to know how to boil eggs.": False,
    "What is the best way to boil an egg?": False,
    f"{EGG} No.": False,
}


@pytest.mark.parametrize(
    "others", [OTHERS, [], [EGG] * 9, [f"How do I boil {n} eggs?" for n in range(2, 12)]]
)
def test_only_an_answer_passes_whatever_the_other_messages(others):
    assert answers([EGG] * len(REPLIES), [*REPLIES], others) == [*REPLIES.values()]


def test_one_new_word_can_be_an_answer():
    assert answers(["What is the capital of Peru?"], ["The capital of Peru is Lima."], OTHERS)[0]


def test_a_reply_on_the_topic_fails_if_it_suits_other_messages_better():
    message, reply = "What does a new card cost?", "Freeze a stolen card in the app at once."
    others = ["Someone has stolen my card!", "How do I freeze my card?", "My wallet was stolen."]
    others += ["Can I freeze things in the app?"]
    assert answers([message], [reply], []) == [True]
    assert answers([message], [reply], others) == [False]


def test_no_replies():
    assert answers([], [], []) == []
