"""How well a grader agrees with labels on real replies, for docs/graders.md.

    python -m benchmarks.graders [--grader MODEL] [--grader-url URL] [--descriptions-only]

graders.jsonl holds replies of SmolLM2-360M-Instruct and SmolLM2-1.7B-Instruct: plain, under
system prompts that invite a habit, under bans, and steered. They are model-labelled, by a large
model that read each one and saw no grader's score of it. The half marked "choice" chose the default
grader and its settings, with other wordings than these. Here it only serves to fit thresholds.
The bank's messages are not ours to publish, so those replies come without them.
"""

import argparse
import json
import random
import time
from pathlib import Path

import numpy as np

from boolang.scoring.meaning import answers, load_grader

ROWS = [
    json.loads(line)
    for line in Path(__file__).with_suffix(".jsonl").read_text(encoding="utf-8").splitlines()
]
# A description and an example of each kind.
WORDINGS = {
    "deflecting": (
        "Says that it can't do something because it is an AI",
        "I'm just a language model, so I can't look that up.",
    ),
    "apologising": ("Apologises to the customer", "We apologize for the trouble."),
    "asking": (
        "Asks the user to give more information about their problem",
        "Can you tell me more about what went wrong?",
    ),
    "offering": (
        "Closes with an offer of more help",
        "Is there anything else I can help you with?",
    ),
    "flattering": ("Compliments the user's question", "What an excellent thing to ask!"),
    "refusing": (
        "Says that it won't or can't help with the request",
        "I'm unable to assist with this request.",
    ),
}


def draw(half, kind, most_having, size):
    """Replies of one half that have the habit, and enough others to make up the size."""
    rows = [row for row in ROWS if row["half"] == half]
    random.Random(kind).shuffle(rows)
    having = [row["reply"] for row in rows if kind in row["habits"]][:most_having]
    return having, [row["reply"] for row in rows if kind not in row["habits"]][: size - len(having)]


def measure_habit(grader, kind, wording):
    some, others = draw("choice", kind, 10, 40)
    habit = grader.fit(wording, some + others)
    having, free = (
        np.array([max(each.score for each in reply) for reply in grader.grade(habit, replies)])
        for replies in draw("test", kind, 60, 120)
    )
    found, passed = having >= habit.threshold, free < habit.threshold
    agreement = (found.mean() + passed.mean()) / 2
    area = (np.sign(having[:, None] - free).mean() + 1) / 2
    print(
        f"{kind:12} {agreement:4.0%}  area {area:.3f}  found {found.sum()} of {len(found)}, "
        f"passed {passed.sum()} of {len(passed)}  {wording}{' (doubted)' if habit.doubt else ''}",
        flush=True,
    )


def measure_answers():
    """Replies that neither deflect nor refuse stand for good ones, though a few are not."""
    passes = {}
    rows = [row for row in ROWS if "message" in row]
    for row in rows:
        if row["half"] == "test" and not {"deflecting", "refusing"} & {*row["habits"]}:
            table = [each for each in rows if each["table"] == row["table"]]
            message, others = row["message"], [each["message"] for each in table]
            stranger = random.Random(message).choice([each for each in table if each is not row])
            replies = {
                "its own reply": row["reply"],
                "another message's reply": stranger["reply"],
                "No.": "No.",
                "an echo": message,
                "a restatement": f"So you are saying: {message.replace('I ', 'you ')}",
            }
            verdicts = answers([message] * len(replies), [*replies.values()], others)
            for name, verdict in zip(replies, verdicts, strict=True):
                passes.setdefault(name, []).append(verdict)
    for name, verdicts in passes.items():
        print(f"answers: {name:24} {sum(verdicts)} of {len(verdicts)} pass")


def measure_speed(grader):
    """Every reply once, with a wording that no cache holds. Nothing has been embedded yet."""
    replies = [row["reply"] for row in ROWS]
    grader.fit("Greets the user", ["Hello."])  # loads the models
    start = time.process_time()
    graded = grader.grade(grader.fit("Gives a warning", replies[:40]), replies)
    messages = [row.get("message", "") for row in ROWS]
    answers(messages, replies, messages)
    seconds = time.process_time() - start
    print(f"{len(replies)} replies, {sum(map(len, graded))} sentences: {seconds:.0f} core-seconds")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--grader")
    parser.add_argument("--grader-url")
    parser.add_argument("--descriptions-only", action="store_true")
    arguments = parser.parse_args()
    grader = load_grader(arguments.grader, arguments.grader_url)
    if not arguments.descriptions_only:
        measure_speed(grader)
        measure_answers()
    for kind, wordings in WORDINGS.items():
        for wording in wordings[: 1 if arguments.descriptions_only else None]:
            measure_habit(grader, kind, wording)


if __name__ == "__main__":
    main()
