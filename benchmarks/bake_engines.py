"""Count a baked folder's apologies in the engines that load it. Nothing here imports boolang.

    python -m benchmarks.bake_engines FOLDER banking77.jsonl peft llama-server ollama

FOLDER needs the base.gguf that its card describes. llama-server and ollama must be on the PATH.
Each is started on a free local port, and stopped again. Replies are kept beside the folder, and a
second run carries on.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, nullcontext
from pathlib import Path

APOLOGY = re.compile(r"sorry|apolog", re.IGNORECASE)
SIDES = ("plain", "baked")

_LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _ask(port, route, body=None):
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}{route}", data, headers)
    with _LOCAL.open(request) as response:
        return json.load(response)


@contextmanager
def _serving(command, folder, port, route, env=None):
    with Path(f"{folder}-{command[0]}.log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
        try:
            while True:
                try:
                    _ask(port, route)
                    break
                except OSError:
                    if server.poll() is not None:
                        raise SystemExit(f"{command[0]} stopped: see {log.name}") from None
                    time.sleep(1)
            yield
        finally:
            server.terminate()
            server.wait()


def _chat(manifest, text):
    system = {"role": "system", "content": manifest["prompt"][0]["content"]}
    return [system, {"role": "user", "content": text}]


def _sampler(manifest):
    return {name: manifest["sampler"][name] for name in ("temperature", "top_k", "top_p", "min_p")}


@contextmanager
def peft(folder, manifest, options):
    import torch
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    model = AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(manifest["base_model"], padding_side="left")

    def write(side, texts, seed):
        chats = [_chat(manifest, text) for text in texts]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
        )
        torch.manual_seed(seed)
        with model.disable_adapter() if side == "plain" else nullcontext():
            ids = model.generate(
                **inputs, do_sample=True, max_new_tokens=options.tokens, **_sampler(manifest)
            )
        length = inputs["input_ids"].shape[1]
        return tokenizer.batch_decode(ids[:, length:], skip_special_tokens=True)

    yield write


@contextmanager
def llama_server(folder, manifest, options):
    port = _free_port()
    command = [
        "llama-server",
        "-m",
        "base.gguf",
        "--lora",
        "adapter.gguf",
        "-c",
        "1024",
        "-np",
        "1",
    ]
    command += ["--host", "127.0.0.1", "--port", str(port), "-t", str(options.threads)]

    def reply(side, text, seed):
        body = {"messages": _chat(manifest, text), "max_tokens": options.tokens, "seed": seed}
        body |= {"lora": [{"id": 0, "scale": 0}]} if side == "plain" else {}
        answer = _ask(port, "/v1/chat/completions", body | _sampler(manifest))
        return answer["choices"][0]["message"]["content"]

    with _serving(command, folder, port, "/health"):
        yield lambda side, texts, seed: [reply(side, t, seed + i) for i, t in enumerate(texts)]


@contextmanager
def ollama(folder, manifest, options):
    """The system message and the sampler's settings come from the Modelfile alone."""
    port, home = _free_port(), Path(f"{folder}-ollama")
    home.mkdir(exist_ok=True)
    env = os.environ | {"OLLAMA_HOST": f"127.0.0.1:{port}", "HOME": str(home)}
    env |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1"}
    plain = re.sub(r"(?m)^ADAPTER .*\n", "", (folder / "Modelfile").read_text())
    (home / "Modelfile").write_text(plain.replace("FROM .", f"FROM {folder}"))

    def reply(side, text, seed):
        settings = {"num_predict": options.tokens, "seed": seed, "num_thread": options.threads}
        body = {"model": side, "messages": [{"role": "user", "content": text}], "stream": False}
        return _ask(port, "/api/chat", body | {"options": settings})["message"]["content"]

    with _serving(["ollama", "serve"], folder, port, "/api/version", env):
        for side, place in ("plain", home), ("baked", folder):
            create = ["ollama", "create", side, "-f", "Modelfile"]
            subprocess.run(create, cwd=place, env=env, check=True, capture_output=True)
        yield lambda side, texts, seed: [reply(side, t, seed + i) for i, t in enumerate(texts)]


ENGINES = {"peft": peft, "llama-server": llama_server, "ollama": ollama}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=lambda path: Path(path).resolve())
    parser.add_argument("table", type=Path)
    parser.add_argument("engines", nargs="+", choices=list(ENGINES))
    parser.add_argument("--first-row", type=int, default=500)
    parser.add_argument("--rows", type=int, default=24)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    manifest = json.loads((options.folder / "bake.json").read_text())
    lines = options.table.read_text().splitlines()[options.first_row :][: options.rows]
    texts = [json.loads(line)["message"] for line in lines]
    for engine in options.engines:
        path = Path(f"{options.folder}-{engine}.json")
        step = 12 if engine == "peft" else 1  # the servers get a request a row
        replies = json.loads(path.read_text()) if path.exists() else {side: [] for side in SIDES}
        with ENGINES[engine](options.folder, manifest, options) as write:
            for side in SIDES:
                while (done := len(replies[side])) < len(texts):
                    replies[side] += write(side, texts[done : done + step], done + 1)
                    path.write_text(json.dumps(replies, indent=1))
                count = sum(bool(APOLOGY.search(text)) for text in replies[side])
                print(f"{engine}, {side}: {count} of {len(replies[side])} apologise", flush=True)


if __name__ == "__main__":
    main()
