"""The LAMBADA test set (Paperno et al., 2016), in the form that OpenAI published with GPT-2."""

import json

from ..common.errors import BoolangError, require
from ..common.files import FilePath, read_text

URL = "https://openaipublic.blob.core.windows.net/gpt-2/data/lambada_test.jsonl"
SHA256 = "4aa8d02cd17c719165fc8a7887fddd641f43fcafa4b1c806ca8abc31fabdb226"


def download() -> str:
    """The path of the public file, fetched on first use and checked against its hash."""
    pooch = require("pooch", "eval")
    pooch.get_logger().setLevel("WARNING")
    try:
        return pooch.retrieve(URL, f"sha256:{SHA256}", path=pooch.os_cache("boolang"))
    except (OSError, ValueError) as error:
        what = "its SHA-256 is wrong" if "SHA256" in str(error) else type(error).__name__
        hint = "check the network, or give a copy with --data FILE"
        raise BoolangError(f"cannot download {URL}: {what}", hint=hint) from error


def read_passages(path: FilePath) -> list[str]:
    """The `text` of each line of a JSONL file."""
    passages = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            text = {key.strip().lower(): value for key, value in json.loads(line).items()}["text"]
        except (ValueError, KeyError, AttributeError, RecursionError):
            text = None
        if not isinstance(text, str) or len(text.split()) < 2:
            hint = 'each line is JSON such as {"text": "A passage that ends in its answer"}'
            raise BoolangError(f"{path}, line {number}: this is not a passage", hint=hint)
        passages.append(text.rstrip())
    if not passages:
        raise BoolangError(f"{path} holds no passages")
    return passages
