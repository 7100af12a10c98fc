"""The card: what the folder says of itself. It quotes no row."""

import json
import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ..common.options import SAMPLERS, flag_name
from .folder import ADAPTER_GGUF, CARD, MANIFEST, MERGED, MODEL_GGUF, MODELFILE, TEMPLATE
from .plan import DEFAULT_GGUF_TYPE, BakePlan
from .verdict import Baking

if TYPE_CHECKING:
    from .export import Export

# What --max-lora-rank takes. The first is its default.
_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)
_MOST_LISTED = 12
_LONGEST_NAME = 80  # that Ollama takes
_CONVERTER_TYPES = ("F32", "F16", "BF16", "Q8_0")
_CONVERSION = """\
git clone --depth 1 https://github.com/ggml-org/llama.cpp
pip install sentencepiece
python llama.cpp/convert_hf_to_gguf.py {} --outtype {} --outfile {}"""
_PEFT = """\
from pathlib import Path

from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

model = AutoPeftModelForCausalLM.from_pretrained(".")
tokenizer = AutoTokenizer.from_pretrained({})
tokenizer.chat_template = Path("{}").read_text(encoding="utf-8")
messages = [{{"role": "user", "content": "Hello"}}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
sampler = dict({}, repetition_penalty=1.0)
tokens = model.generate(**inputs, **sampler, max_new_tokens=40)
print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""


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


def card(entries: Mapping[str, Any], baking: Baking, export: "Export") -> str:
    base, training = entries["base_model"], entries["training"]
    hub_name = "" if os.path.isabs(base) else f"base_model: {json.dumps(base)}\n"
    kinds = ("sentences", "phrases", "regexes")
    habit = [each for kind in kinds for each in entries["habit"].get(kind, ())]
    options = {flag_name(name): v for name, v in {**entries["options"], **training}.items()}
    settings = [[name, _value(v)] for name, v in [*entries["params"].items(), *options.items()]]
    sections = [
        f"---\n{hub_name}library_name: peft\npipeline_tag: text-generation\n"
        "tags: [lora, boolang]\n---",
        f"# {_name(export)}",
        f"`{base}` with a LoRA adapter, which `boolang bake` distilled from the program below. "
        "It needs no boolang to run. What the program banned is less likely, but still possible.",
        "\n".join(f"- {limit}" for limit in _limits(entries, export)),
        "## Running it",
        "Run these in this folder.",
        *_gguf_engines(base, export),
        *_vllm(base, training["rank"], export),
        *_peft(base, export),
        "## The prompt",
        *_about_prompt(entries, export),
        "## Results",
        f"On {baking.rows:,} held-out rows, after training on {baking.training_rows:,} others. "
        "Plain is the base model with the prompt above, steered is the program, and baked has the "
        f"weights of `{export.label}`. Cost is in nats a token under plain.",
        f"The habit is any of: {_value(habit)}." if habit else "",
        _table(*baking.table()),
        baking.verdict,
        baking.damage,
        "## How it was made",
        _fenced(entries["program"]),
        _table(["Setting", "Value"], settings),
        f"`{MANIFEST}` has all of this in full.",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def next_steps(export: "Export") -> str:
    """For the terminal, where paths start from the working folder."""
    folder, name = export.folder.path, _name(export)
    if export.shipped != MODEL_GGUF:
        adds = f"; --gguf-type {DEFAULT_GGUF_TYPE} adds the whole model, for Ollama"
        return f"{folder / CARD} has each engine's commands{adds * (export.shipped != MERGED)}"
    modelfile, model = (shlex.quote(str(folder / each)) for each in (MODELFILE, MODEL_GGUF))
    return (
        f"run it with Ollama or llama.cpp; {folder / CARD} has the prompt, and other engines\n"
        f"  ollama create {name} -f {modelfile} && ollama run {name}\n"
        f"  llama-server -m {model}"
    )


def _name(export: "Export") -> str:
    name = re.sub(r"[^a-z0-9]+", "-", export.folder.path.resolve().name.lower())
    return name[:_LONGEST_NAME].strip("-") or "baked"


def _limits(entries: Mapping[str, Any], export: "Export") -> list[str]:
    """What some engine cannot be given."""
    limits, stops = [], entries["sampler"]["stop"]
    if export.layout.left:
        limits.append("No engine can build all of the prompt: send the parts under *The prompt*.")
    if entries["start_token"] is not None and export.layout.is_chat:
        start = _value(entries["start_token"])
        limits.append(f"No engine can be given the start token {start}, which was measured.")
    if stops:
        limits.append(f"llama-server and vLLM need `stop` in each request: {_value(stops)}.")
    if export.shipped == MERGED:
        limits.append(f"bake cannot write this model as GGUF, so convert `{MERGED}/` as below.")
    return limits + (export.modelfile.limits if export.gguf_type != "none" else [])


def _gguf_engines(base: str, export: "Export") -> list[str]:
    sampler, name = export.sampler, _name(export)
    flags = f" --samplers '{sampler['order']}' --temp {sampler['temperature']}"
    flags += "".join(f" --{flag_name(key)} {sampler[key]}" for key in ("top_k", "top_p", "min_p"))
    if export.gguf_type == "none":
        rerun = (
            f"For Ollama, llama.cpp or LM Studio, run the same bake with `--gguf-type "
            f"{DEFAULT_GGUF_TYPE}`, which adds the whole model and does not train again."
        )
        command = f"llama-server -m base.gguf --lora {ADAPTER_GGUF} --chat-template-file {TEMPLATE}"
        with_base = f"Or copy a GGUF file of `{base}` to `base.gguf`:"
        return [rerun, with_base, _fenced(command + flags, "sh")] if export.is_listed else [rerun]
    parts = []
    if export.shipped == MERGED:
        precision = export.gguf_type if export.gguf_type in _CONVERTER_TYPES else DEFAULT_GGUF_TYPE
        steps = _CONVERSION.format(MERGED, precision.lower(), MODEL_GGUF)
        parts += [
            f"If llama.cpp knows the family, first make `{MODEL_GGUF}`, in bake's own Python:",
            _fenced(steps, "sh"),
        ]
    requantize = " --allow-requantize" * (export.gguf_type.startswith("Q"))
    return [
        *parts,
        "**Ollama**, with its app or `ollama serve` running:",
        _fenced(f"ollama create {name} -f {MODELFILE}\nollama run {name}", "sh"),
        "**llama.cpp**:",
        _fenced(f"llama-server -m {MODEL_GGUF}{flags * (export.shipped == MERGED)}", "sh"),
        "**LM Studio**, whose own sampler you then set as under *The prompt*:",
        _fenced(f"lms import {MODEL_GGUF} --copy", "sh"),
        "A smaller file, a K-quant, is best made from a bake with `--gguf-type F16`. Name it after "
        "the Modelfile's `FROM`. More rounding can undo the adapter, so read its replies.",
        _fenced(f"llama-quantize{requantize} {MODEL_GGUF} model-Q4_K_M.gguf Q4_K_M", "sh"),
    ]


def _vllm(base: str, rank: int, export: "Export") -> list[str]:
    name = _name(export)
    if export.is_listed:
        limit = next(each for each in _VLLM_RANKS if each >= rank)
        model = f'{shlex.quote(base)} --enable-lora --lora-modules {name}="$PWD"'
        model += f" --max-lora-rank {limit}" * (limit > _VLLM_RANKS[0])
    elif export.merges:
        # vLLM has no LoRA for some families. Where it keeps the text layers under language_model,
        # it loads an adapter and silently uses none of it.
        model = f"{MERGED} --served-model-name {name}"
    else:
        return [f"For vLLM, run the same bake with `--merge`, and serve `{MERGED}/`."]
    sampler = json.dumps({key: export.sampler[key] for key in SAMPLERS})
    lines = [
        f"vllm serve {model}",
        f"--chat-template {TEMPLATE} --chat-template-content-format string",
        f"--generation-config vllm --override-generation-config '{sampler}'",
    ]
    heading = f"**vLLM**, where a request then names the model `{name}`:"
    return [heading, _fenced(" \\\n  ".join(lines), "sh")]


def _peft(base: str, export: "Export") -> list[str]:
    sampler = {key: export.sampler[key] for key in SAMPLERS}
    sampler = {"do_sample": True, **sampler} if sampler["temperature"] else {"do_sample": False}
    settings = ", ".join(f"{key}={value}" for key, value in sampler.items())
    code = _PEFT.format(json.dumps(base, ensure_ascii=False), TEMPLATE, settings)
    return ["**transformers**, with PEFT:", _fenced(code, "python")]


def _about_prompt(entries: Mapping[str, Any], export: "Export") -> list[str]:
    layout = export.layout
    parts = [
        f"`{TEMPLATE}` builds it, and the commands above use that. Send each message as it is."
    ]
    if layout.system:
        parts += ["A request with no system message gets this one:", _fenced(layout.system)]
    elif layout.is_chat and not any(each["role"] == "system" for each in layout.left):
        parts.append(
            "It adds no system message, so send the one that the table's rows had, if any."
        )
    if layout.examples:
        parts.append(f"It adds the program's {len(layout.examples)} example messages, so do not.")
    if any(layout.around_input):
        wrapped = "\\(input)".join(layout.around_input)
        parts += ["It puts the last user message in this text:", _fenced(wrapped)]
    for message in layout.left:
        role = message["role"] or "user"
        parts += [f"Send this {role} message yourself:", _fenced(message["content"])]
    if any(message["varies"] for message in layout.left):
        parts.append("Each `\\(name)` stands for the value of that column.")
    if entries["template_args"]:
        parts.append(f"It fixes these values: {_value(entries['template_args'])}.")
    sampler = export.sampler
    names = SAMPLERS if sampler["temperature"] else ["temperature"]
    named = ", ".join(f"{flag_name(name)} {sampler[name]}" for name in names)
    measured = f"It was measured with {named} and no repetition penalty"
    return [
        *parts,
        f"{measured}. It learnt from the first {sampler['max_tokens']:,} tokens of each reply.",
    ]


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
