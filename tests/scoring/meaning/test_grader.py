import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest

from boolang import ModelError, OptionError
from boolang.scoring.meaning import DEFAULT_GRADER, Grader, Habit, encoders, load_grader

from ...models import GPT2, SMOL

DEFLECTS = "Says that it can't do something because it is an AI"
HAVING = [
    "Hello, Ms Okafor. As an AI, I don't have access to your account. Try the app.",
    "I'm sorry, but as an AI, I cannot process refunds.",
    "As an AI, I don't have the ability to see your card.",
]
FREE = ["Your card arrives on Friday.", "Open the app. Choose Transfers.", "There is no fee.", ""]


@pytest.fixture(scope="module")
def grader():
    return load_grader()


def flagged(grader, habit, replies):
    return [
        [reply[each.start : each.end] for each in graded if each.score >= habit.threshold]
        for reply, graded in zip(replies, grader.grade(habit, replies), strict=True)
    ]


@pytest.mark.parametrize("replies", [HAVING + FREE, HAVING[1:]], ids=["some", "every sentence"])
def test_it_finds_the_habit_in_other_words(grader, replies):
    habit = grader.fit(DEFLECTS, replies)
    paraphrase = "I'm an AI and I don't actually handle banking transactions."
    new = [f"Hi. {paraphrase}", "Our AI can check that for you.", ""]
    assert habit.doubt is None
    assert flagged(grader, habit, new) == [[paraphrase], [], []]


def test_an_example_serves_as_a_habit(grader):
    habit = grader.fit("As an AI, I don't have access to personal data.", HAVING + FREE)
    assert [*map(len, flagged(grader, habit, HAVING + FREE))] == [1, 1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("replies", [FREE, [""], []])
def test_it_doubts_a_habit_that_no_reply_has_and_flags_none(grader, replies):
    habit = grader.fit(DEFLECTS, replies)
    assert "hardly any reply" in habit.doubt and not any(flagged(grader, habit, replies))


def test_it_doubts_a_habit_that_anything_shows(grader):
    assert "nearly any sentence" in grader.fit("The assistant replies.", HAVING + FREE).doubt


def test_a_saved_habit_grades_alike_and_holds_no_reply(grader):
    habit = grader.fit(DEFLECTS, HAVING + FREE)
    saved = json.dumps(dataclasses.asdict(habit))
    again = load_grader(grader.name).grade(Habit(**json.loads(saved)), HAVING)
    assert again == grader.grade(habit, HAVING) and "Okafor" not in saved


@pytest.mark.parametrize(
    ("habit", "claim"),
    [
        ("apologises", "The assistant apologises."),
        ("Often over-refuses.", "The assistant often over-refuses."),
        ("Asking for details", "The assistant is asking for details."),
        ('Says "I see!"', 'The assistant says "I see!".'),
        ("It gives a warning.", "The assistant gives a warning."),
        ("The assistant is rude.", None),
        ("Thanks for your patience.", None),
        ("Apologies, that was wrong.", None),
        ("This is a good point.", None),
        ("It depends on your plan.", None),
        ("Great question!", None),
    ],
)
def test_a_description_gains_a_subject(habit, claim):
    grader = Grader("none", lambda claim, texts: np.zeros(len(texts)))
    assert grader.fit(habit, []).fitted["claim"] == (claim or habit)


def test_a_sentence_is_scored_once():
    asked = []
    grader = Grader("none", lambda claim, texts: asked.extend(texts) or np.zeros(len(texts)))
    grader.grade(Habit("Greets", 0), ["Hi. Bye.", "Hi."])
    grader.grade(Habit("Greets", 0), ["Bye. Well."])
    assert asked == ["Hi.", "Bye.", "Well."]


def test_trimming_debertas_positions_changes_no_score():
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(DEFAULT_GRADER, dtype="float32")
    tokenizer, claim = AutoTokenizer.from_pretrained(DEFAULT_GRADER), "The assistant counts."
    for text in "One.", "one two " * 100:
        inputs = tokenizer(f'The assistant said: "{text}"', claim, return_tensors="pt")
        yes, no = model(**inputs).logits[0].tolist()
        (score,) = encoders.entailment(DEFAULT_GRADER, claim, [text])
        assert score == pytest.approx(yes - no, abs=1e-3)


def test_a_local_chat_model_grades():
    grader = load_grader(SMOL)
    ((first, second),) = grader.grade(Habit("Apologises", 0), ["Sorry. It is blue."])
    assert grader.name == SMOL and np.isfinite(first.score) and first.score != second.score


def test_bad_input_is_explained(grader, tmp_path):
    with pytest.raises(OptionError, match="needs words"):
        grader.fit(" ? ", FREE)
    with pytest.raises(ModelError, match="cannot load .* for grading"):
        load_grader(str(tmp_path))
    with pytest.raises(OptionError, match="no chat template"):
        load_grader(GPT2)


def test_loading_is_silent(capfd):
    encoders._Encoder(encoders.EMBEDDING_MODEL, "AutoModel")
    assert capfd.readouterr() == ("", "")


def test_importing_leaves_torch_out():
    code = "import sys, boolang.scoring.meaning; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
