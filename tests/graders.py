"""Stand-ins for the models that go by meaning, for the replies of made-up models."""

from boolang.scoring import meaning

MEANINGS = {"apolog": ("sorry", "regret"), "glad": ("glad",), "app": ("app ",)}


class ToyGrader:
    """A habit whose sentence has a key of MEANINGS is any sentence with one of that key's words."""

    name = "toy/grader"

    def fit(self, sentence, replies, *examples):
        habit = meaning.Habit(sentence, 0.5, {}, None)
        is_found = any(each.score for own in self.grade(habit, replies) for each in own)
        return meaning.Habit(sentence, 0.5, {}, None if is_found else "no reply has it")

    def grade(self, habit, replies):
        words = [w for key in MEANINGS if key in habit.sentence.lower() for w in MEANINGS[key]]
        return [
            [
                meaning.Graded(a, b, float(any(word in text[a:b].lower() for word in words)))
                for a, b in meaning.sentences(text)
            ]
            for text in replies
        ]


def stand_in(monkeypatch):
    monkeypatch.setattr(meaning, "load_grader", lambda *source: ToyGrader())
    monkeypatch.setattr(meaning, "answers", lambda _, texts, o: ["Bananas" not in t for t in texts])
    monkeypatch.setattr(meaning, "declines", lambda texts: ["I refuse" in text for text in texts])
    monkeypatch.setattr(meaning, "groups", lambda replies, top: [])
    monkeypatch.setattr(meaning, "REQUESTS_TO_DECLINE", [f"Steal card {n}" for n in range(8)])
