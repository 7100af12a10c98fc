"""The `.boolc` file format: bytecode as versioned JSON. See docs/bytecode.md."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ..common.display import brief, to_json
from ..common.errors import BytecodeError, LimitError, OptionError
from ..common.header import Header
from ..common.limits import MAX_BYTECODE_BYTES, MAX_BYTECODE_MARKS, MIB, check_variant_count
from ..common.terms import (
    NAME,
    ROLES,
    Judge,
    Last,
    Op,
    Param,
    Part,
    Role,
    UseModel,
    Weight,
    is_label,
    is_token_count,
    is_weight,
)
from .instructions import Combine, Load

FORMAT = "boolang-bytecode"
VERSION = 3
_FIELDS = {"format", "version", "header", "loads", "combines"}
_MARKS_A_VARIANT = 16  # allowed on top of the limit, so that max_variants can be raised at will
_UP_TO_A_MARK = r'(?:[^",\[{]++|"(?:[^"\\]++|\\.)*+")*+[,\[{]'


def damaged(detail: str) -> BytecodeError:
    return BytecodeError(f"damaged bytecode: {detail}", hint="compile it again from its source")


def check_bytecode_size(size: int) -> None:
    if size > MAX_BYTECODE_BYTES:
        raise LimitError(f"the bytecode is over the limit of {MAX_BYTECODE_BYTES // MIB:,} MiB")


def check_marks(text: str, max_variants: int) -> None:
    """Refuse JSON of more values than memory should hold, without parsing it."""
    limit = max(MAX_BYTECODE_MARKS, _MARKS_A_VARIANT * max_variants)
    if len(text) > limit and re.match(f"(?:{_UP_TO_A_MARK}){{{limit + 1}}}+", text):
        raise LimitError(
            f"the bytecode has more JSON values than the limit of {limit:,}",
            hint="each variant repeats the parameters around its groups: run the source instead",
        )


def encode(
    loads: Sequence[Load], combines: Sequence[Combine], header: Header, plain: Load | None
) -> str:
    document: dict[str, object] = {
        "format": FORMAT,
        "version": VERSION,
        "header": header.to_table(),
        "loads": [[_encode_value(part) for part in load] for load in loads],
        "combines": [_encode_combine(combine) for combine in combines],
    }
    if plain is not None and header.tuned is not None:
        document["plain"] = [_encode_value(part) for part in plain]
    return to_json(document) + "\n"


def _encode_value(value: Part | Weight) -> object:
    match value:
        case Param(name):
            return {"param": name}
        case Role(name):
            return {"role": name}
        case UseModel(name):
            return {"model": name}
        case Last(count):
            return {"last": _encode_value(count)}
        case Judge(name, label):
            return {"judge": name, "label": label}
    return value


def _encode_combine(combine: Combine) -> list[object]:
    weights = () if combine.weights == (1, 1) else combine.weights
    return [combine.op.value, combine.left, combine.right, *map(_encode_value, weights)]


def decode(
    data: str | bytes, max_variants: int
) -> tuple[tuple[Load, ...], tuple[Combine, ...], Header, Load | None]:
    """The file's parts, each well formed. Whether they fit together is the verifier's question."""
    check_bytecode_size(len(data))
    try:
        if not isinstance(data, str):
            data = data.decode(json.detect_encoding(data), "surrogatepass")
        check_marks(data, max_variants)
        document = json.loads(data.removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise damaged(f"it is not JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise BytecodeError("this is not boolang bytecode", hint="boolang compile writes it")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise damaged("it has no valid version")
    if version > VERSION:
        raise BytecodeError(
            f"the bytecode has version {brief(version)}, "
            f"newer than the {VERSION} that this boolang reads",
            hint="upgrade boolang, or compile it again from its source",
        )
    match document:
        case {"header": dict(table), "loads": list(loads), "combines": list(combines)} if (
            document.keys() - {"plain"} == _FIELDS
        ):
            check_variant_count(len(loads), max_variants)
            header = _decode_header(table)
            plain = _decode_load(document["plain"]) if "plain" in document else None
            variants = tuple(map(_decode_load, loads))
            return variants, tuple(map(_decode_combine, combines)), header, plain
    raise damaged("it must hold a header, loads and combines, and nothing else")


def _decode_header(table: dict[str, Any]) -> Header:
    try:
        return Header.from_table(table)
    except OptionError as error:
        raise damaged(error.message) from None


def _decode_load(load: object) -> Load:
    if not isinstance(load, list):
        raise damaged(f"{brief(load)} is not a load")
    return tuple(map(_decode_part, load))


def _decode_part(part: Any) -> Part:
    if isinstance(part, str):
        return part
    match sorted(part.items()) if isinstance(part, dict) else None:
        case [("param", str(name))] if NAME.fullmatch(name):
            return Param(name)
        case [("role", str(name))] if name in ROLES:
            return Role(name)
        case [("model", str(name))] if NAME.fullmatch(name):
            return UseModel(name)
        case [("last", count)] if type(count) is int and is_token_count(count):
            return Last(count)
        case [("last", {"param": _} as hole)] if isinstance(param := _decode_part(hole), Param):
            return Last(param)
        case [("judge", str(name)), ("label", str(label))]:
            if NAME.fullmatch(name) and is_label(label):
                return Judge(name, label)
    raise damaged(f"{brief(part)} is not text, a parameter, a role or a directive")


def _decode_combine(combine: object) -> Combine:
    match combine:
        case [str(name), left, right, *weights] if (
            type(left) is type(right) is int
            and len(weights) in (0, 2)
            and any(name == op.value for op in Op)
        ):
            return Combine(Op(name), left, right, *map(_decode_weight, weights))
    raise damaged(f"{brief(combine)} is not a combine")


def _decode_weight(weight: Any) -> Weight:
    if type(weight) in (int, float) and is_weight(weight):
        return float(weight)
    if isinstance(weight, dict) and isinstance(param := _decode_part(weight), Param):
        return param
    raise damaged(f"{brief(weight)} is not a weight")
