"""JSON that a user wrote, with errors that point at the fault."""

import json
from typing import Any

from .errors import OptionError, Source, Span


def parse_json(text: str, name: str) -> Any:
    if not text.strip():
        raise OptionError(f"{name} is empty")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = Span(Source(text, name), error.pos, error.pos + 1)
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        hint = "JSON has double quotes, and no comments, code fences or commas before a } or ]"
        if problem == "Extra data":
            hint = "write one value: several messages go in a list, as [{...}, {...}]"
        message = f"not valid JSON: {problem[0].lower()}{problem[1:]}"
        raise OptionError(message, place, hint) from None
    except (RecursionError, ValueError):
        raise OptionError(f"{name} is nested too deeply, or has a number too long") from None
