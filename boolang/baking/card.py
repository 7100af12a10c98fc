"""The card: what the folder says of itself. It quotes no row."""

import json
import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..common.options import flag_name
from .folder import BASE_GGUF, GGUF, MANIFEST, MERGED
from .plan import BakePlan
from .verdict import Baking

_VLLM_RANKS = (
    16,
    32,
    64,
    128,
    256,
    320,
    512,
)  # what --max-lora-rank takes; the first is its default
_MOST_LISTED = 12


def description(plan: BakePlan, columns: Collection[str], base: str) -> dict[str, Any]:
    """The manifest's entries that say how the adapter was made, and how to use it."""
    program, formats = plan.teacher.program, plan.student.program.header.options
    fixed = {
        name: value for name, value in plan.teacher.reader.defaults.items() if name not in columns
    }
    return {
        "base_model": base,
        "program": (program.source or program.disassemble()).rstrip("\n"),
        "params": fixed,
        "options": plan.baked_options,
        "prompt": plan.messages(columns),
        "template_args": formats.get("template_args"),
        "start_token": formats.get("start_token"),
        "sampler": plan.sampler,
        "training": asdict(plan.training) | {"alpha": plan.training.alpha},
        "habit": {name: getattr(plan.goal.words, name) for name in ("phrases", "regexes", "column")}
        | ({"sentences": plan.goal.habits} if plan.goal.habits else {}),
    }


def card(entries: Mapping[str, Any], baking: Baking, folder: Path, has_gguf: bool) -> str:
    base, training = entries["base_model"], entries["training"]
    name = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower()).strip("-") or "baked"
    hub_name = "" if os.path.isabs(base) else f"base_model: {json.dumps(base)}\n"
    headings, rows = baking.table()
    habit = [
        each
        for kind in ("sentences", "phrases", "regexes")
        for each in entries["habit"].get(kind, ())
    ]
    settings = {**entries["params"], **{flag_name(k): v for k, v in entries["options"].items()}}
    sections = [
        f"---\n{hub_name}library_name: peft\npipeline_tag: text-generation\n"
        "tags: [lora, boolang]\n---",
        f"# {name}",
        f"A LoRA adapter for `{base}`, which `boolang bake` distilled from the program below. "
        "It needs no boolang to run. What the program banned is less likely, but still possible.",
        "## The prompt to use",
        *_about_prompt(entries),
        "## Results",
        f"On {baking.rows:,} held-out rows, after training on {baking.training_rows:,} others. "
        "Plain is the base model with the prompt above, and steered is the program. Cost is in "
        "nats a token under plain.",
        *([f"The habit is any of: {_value(habit)}."] if habit else []),
        _table(headings, rows),
        baking.verdict,
        "## Loading it",
        "Run these in this folder.",
        *_commands(entries, name, has_gguf, (folder / MERGED).exists()),
        "## How it was made",
        _fenced(entries["program"]),
        _table(
            ["Setting", "Value"],
            [
                [key, _value(value)]
                for key, value in [
                    *settings.items(),
                    *((flag_name(k), v) for k, v in training.items()),
                ]
            ],
        ),
        f"`{MANIFEST}` has all of this in full.",
    ]
    return "\n\n".join(sections) + "\n"


def _is_one_column(message: Mapping[str, Any]) -> bool:
    return message["varies"] and bool(re.fullmatch(r"\\\(\w+\)", message["content"]))


def _about_prompt(entries: Mapping[str, Any]) -> list[str]:
    prompt = list(entries["prompt"])
    if prompt and prompt[-1]["role"] == "user" and _is_one_column(prompt[-1]):
        prompt.pop()
    roles = [message["role"] for message in prompt]
    if roles == [None]:
        parts = ["Send this text, with no chat template:", _fenced(prompt[0]["content"])]
    else:
        parts = [] if "system" in roles else ["Send no system message."]
        for message in prompt:
            parts += [f"Send exactly this {message['role']} message:", _fenced(message["content"])]
        parts += [] if "user" in roles else ["The user's messages follow as they are."]
    if any(message["varies"] for message in prompt):
        parts.append("Each `\\(name)` stands for the value of that column.")
    if entries["template_args"]:
        parts.append(f"Give the chat template these values: {_value(entries['template_args'])}.")
    if entries["start_token"] is not None:
        parts.append(f"The start token is {_value(entries['start_token'])}.")
    sampler = dict(entries["sampler"])
    length = sampler.pop("max_tokens")
    if sampler.pop("greedy"):
        sampler = {"temperature": 0, "stop": sampler["stop"]}
    named = ", ".join(f"{key} {_value(v)}" for key, v in sampler.items() if v not in ((), []))
    measured = f"It was measured with {named} and no repetition penalty"
    return [*parts, f"{measured}. It learnt from the first {length:,} tokens of each reply."]


def _commands(entries: Mapping[str, Any], name: str, has_gguf: bool, is_merged: bool) -> list[str]:
    base, rank = entries["base_model"], entries["training"]["rank"]
    quoted = shlex.quote(base)
    limit = next(each for each in _VLLM_RANKS if each >= rank)
    more = f" --max-lora-rank {limit}" * (limit > _VLLM_RANKS[0])
    parts = [
        "transformers, with PEFT:",
        _fenced(
            "from peft import AutoPeftModelForCausalLM\n"
            "from transformers import AutoTokenizer\n\n"
            'model = AutoPeftModelForCausalLM.from_pretrained(".")\n'
            f"tokenizer = AutoTokenizer.from_pretrained({json.dumps(base, ensure_ascii=False)})",
            "python",
        ),
        f"vLLM, where a request then names the model `{name}`:",
        _fenced(f'vllm serve {quoted} --enable-lora --lora-modules {name}="$PWD"{more}', "sh"),
    ]
    if has_gguf:
        source = quoted if os.path.isabs(base) else f'"$(hf download --quiet {quoted})"'
        parts += [
            f"llama.cpp and Ollama need the base model as `{BASE_GGUF}`. Copy a GGUF file of it "
            "here, or make one with the script in llama.cpp's source:",
            _fenced(f"python convert_hf_to_gguf.py {source} --outfile {BASE_GGUF}", "sh"),
            "llama.cpp:",
            _fenced(f"llama-server -m {BASE_GGUF} --lora {GGUF}", "sh"),
            "Ollama:",
            _fenced(f"ollama create {name} -f Modelfile\nollama run {name}", "sh"),
            "For some families, such as Qwen3, Ollama answers that LoRAs are not implemented. Then "
            f"bake with `--merge`, convert `{MERGED}/` to `{BASE_GGUF}` in place of the base "
            "model, and delete the Modelfile's `ADAPTER` line.",
        ]
    else:
        parts.append(
            "There is no GGUF adapter for this family of models. For llama.cpp or Ollama, convert "
            f"the whole model that `--merge` writes into `{MERGED}/`."
        )
    if is_merged:
        parts.append(f"`{MERGED}/` is the whole model with the adapter in it, for any engine.")
    return parts


def _value(value: Any) -> str:
    more = ""
    if isinstance(value, list | tuple) and len(value) > _MOST_LISTED:
        value, more = value[:_MOST_LISTED], f" and {len(value) - _MOST_LISTED:,} more"
    text = json.dumps(value, ensure_ascii=False)
    return (f"`` {text} ``" if "`" in text else f"`{text}`") + more


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    cells = ([cell.replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
