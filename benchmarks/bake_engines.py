"""Count a habit in the replies of the engines that a baked folder's card starts.

    python -m benchmarks.bake_engines FOLDER PROGRAM ROWS WORK plain ollama llama-server

PROGRAM is the tuned one that was baked, whose grader counts, and ROWS is JSON Lines with a
`message` each. `plain` is the base model in boolang. The engines must be on the PATH, and get only
the message: the prompt and the sampler come from the folder. A second run carries on.
"""

import argparse
import json
from contextlib import contextmanager
from pathlib import Path

import boolang
from boolang.scoring.goal import Goal
from tests.baking import engines


@contextmanager
def plain(options):
    manifest = json.loads((options.folder / "bake.json").read_bytes())
    vm, program = boolang.VM(manifest["base_model"]), boolang.load(options.program).plain()
    settings = manifest["sampler"] | {"max_tokens": options.tokens}
    yield lambda chat, seed: vm.generate(program, messages=chat, seed=seed, **settings)[0].text


@contextmanager
def ollama(options):
    server = engines.Server("ollama", options.work)
    create, run = engines.card_block(options.folder, "ollama").splitlines()

    def reply(chat, seed):
        settings = {"num_predict": options.tokens, "seed": seed, "num_thread": 1}
        request = {"model": run.split()[-1], "messages": chat, "stream": False, "options": settings}
        return server.ask("/api/chat", **request)["message"]["content"]

    with server.running("ollama serve", options.work, "/api/version"):
        engines.run(create, shell=True, cwd=options.folder, env=server.env)
        yield reply


@contextmanager
def llama_server(options):
    server = engines.Server("llama-server", options.work)

    def reply(chat, seed):
        request = {"messages": chat, "max_tokens": options.tokens, "seed": seed}
        return server.ask("/v1/chat/completions", **request)["choices"][0]["message"]["content"]

    command = engines.card_block(options.folder, "llama-server")
    with server.running(command, options.folder, "/health"):
        yield reply


ENGINES = {"plain": plain, "ollama": ollama, "llama-server": llama_server}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in "folder", "program", "rows", "work":
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    parser.add_argument("engines", nargs="+", choices=list(ENGINES))
    parser.add_argument("--tokens", type=int, default=40)
    options = parser.parse_args()
    options.work.mkdir(exist_ok=True)
    texts = [json.loads(line)["message"] for line in options.rows.read_text().splitlines()]
    goal = Goal().after(boolang.load(options.program))
    for engine in options.engines:
        path = options.work / f"{engine}.json"
        replies = json.loads(path.read_text()) if path.exists() else []
        if len(replies) < len(texts):
            with ENGINES[engine](options) as reply:
                for row in range(len(replies), len(texts)):
                    replies.append(reply([{"role": "user", "content": texts[row]}], row + 1))
                    path.write_text(json.dumps(replies, indent=1))
        for habit in goal.fitted.values():
            graded = goal.grader.grade(habit, replies[: len(texts)])
            count = sum(any(each.score >= habit.threshold for each in own) for own in graded)
            print(f"{engine}: {count} of {len(graded)} have {habit.sentence!r}", flush=True)


if __name__ == "__main__":
    main()
