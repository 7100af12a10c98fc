"""A spreadsheet cell's number or date, as its format code shows it in English."""

import calendar
import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal

Moment = datetime | date | time | timedelta

_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]0+|y+|m+|d+|h+|s+(?:\.0+)?|.', re.I | re.S
)
_DIGITS = ("0", "#", "?")
_HALF_DAYS = {"am/pm", "a/p"}
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)  # more digits than any float has
# These are shown in the way of the reader's own country, which the file does not hold.
_LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd h:mm"}


class UnknownFormat(ValueError):
    """A fraction, a condition or another calendar."""


def plain(value: object) -> str:
    """With no format. A spreadsheet keeps 15 digits."""
    if isinstance(value, bool):
        return str(value).upper()
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def shown(value: object, code: str) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float | Moment) or code == "@":
        return plain(value)
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(_LOCAL_DATES.get(code, code)):
        if token.startswith(("[<", "[>", "[=")):
            raise UnknownFormat(code)
        sections += [[]] if token == ";" else []
        sections[-1] += [token] if token != ";" else []
    if isinstance(value, timedelta) and value.days < 0:
        return f"-{shown(-value, code)}"
    if not isinstance(value, int | float):
        return _moment(value, sections[0]).strip()
    index = 1 if value < 0 and sections[1:] else 2 if value == 0 and sections[2:] else 0
    text = _number(abs(value), sections[index]).strip()
    return "-" * (value < 0 and not index and bool(re.search("[1-9]", text))) + text


def _literal(token: str) -> str:
    if token[0] == "[":  # a colour, or a currency such as [$€-407]
        return token[2:-1].partition("-")[0] if token[1:2] == "$" else ""
    return {'"': token[1:-1], "\\": token[1:], "_": "", "*": ""}.get(token[0], token)


def _number(value: float, tokens: list[str]) -> str:
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    if not places:
        return "".join(
            plain(value) if t.lower() in ("general", "@") else _literal(t) for t in tokens
        )
    if "/" in tokens[places[0] : places[-1]]:
        raise UnknownFormat("a fraction")
    point = tokens.index(".") if "." in tokens else len(tokens)
    whole, fraction = [i for i in places if i < point], [i for i in places if i > point]
    commas = [i for i, token in enumerate(tokens) if token == "," and i > places[0]]
    scale = 2 * tokens.count("%") - 3 * sum(i > places[-1] for i in commas)
    number, pieces = Decimal(plain(value)).scaleb(scale), list(map(_literal, tokens))
    step = Decimal(1).scaleb(-len(fraction))
    for index, token in enumerate(tokens):
        if token[:2].lower() in ("e+", "e-"):
            rounded = Context(len(fraction) + 1, ROUND_HALF_UP).plus(number)
            power = rounded.adjusted() // max(len(whole), 1) * len(whole) if number else 0
            sign = "-" if power < 0 else token[1].strip("-")
            pieces[index] = f"{token[0]}{sign}{abs(power):0{len(token) - 2}}"
            number = number.scaleb(-power)
    before, _, after = f"{number.quantize(step, context=_EXACT):f}".partition(".")
    before = before.lstrip("0").zfill(sum(tokens[i] == "0" for i in whole))
    after = after.rstrip("0").ljust(sum(tokens[i] == "0" for i in fraction), "0")
    if any(i < places[-1] for i in commas):
        before = re.sub(r"\B(?=(?:\d{3})+$)", ",", before)
    for index in (*commas, *places):
        pieces[index] = ""
    for index in reversed(whole[1:]):
        before, pieces[index] = before[:-1], before[-1:]
    pieces[whole[0] if whole else point] = before + "." * (not whole)
    for index, digit in zip(fraction, after, strict=False):
        pieces[index] = digit
    return "".join(pieces)


def _moment(value: Moment, tokens: list[str]) -> str:
    start = datetime(1899, 12, 30)
    if isinstance(value, timedelta):
        value = start + value
    elif isinstance(value, time):
        value = datetime.combine(start, value)
    elif not isinstance(value, datetime):
        value = datetime.combine(value, time())
    codes = [token.lower() for token in tokens]
    units = [code.strip("[")[:1] for code in codes if re.fullmatch(r"\[?[ymdhs]+[.0\]]*", code)]
    seconds, pieces, place = int((value - start).total_seconds()), [], 0
    for token, code in zip(tokens, codes, strict=True):
        if code in _HALF_DAYS:
            pieces.append(token.upper().split("/")[value.hour > 11])
        elif not re.fullmatch(r"\[?[ymdhs]+[.0\]]*", code):
            pieces.append(_literal(token))
        else:
            unit, width = units[place], code.count(units[place])
            is_minute = units[place - 1 : place] == ["h"] or units[place + 1 : place + 2] == ["s"]
            place += 1
            if code[0] == "[":
                pieces.append(f"{seconds // {'h': 3600, 'm': 60}.get(unit, 1):0{width}}")
            else:
                unit = "minute" if unit == "m" and is_minute else unit
                pieces.append(_part(value, unit, width, not _HALF_DAYS.isdisjoint(codes)))
                pieces.append(f".{value.microsecond:06}"[: len(code) - width])
    return "".join(pieces)


def _part(value: datetime, unit: str, width: int, has_half_days: bool) -> str:
    if unit in ("m", "d") and width > 2:
        name = calendar.month_name[value.month] if unit == "m" else f"{value:%A}"
        return name[: {3: 3, 5: 1}.get(width)]
    if unit == "y":
        return str(value.year)[-2 if width < 3 else 0 :]
    hour = (value.hour - 1) % 12 + 1 if has_half_days else value.hour
    parts = {"m": value.month, "d": value.day, "h": hour, "minute": value.minute, "s": value.second}
    return f"{parts[unit]:0{min(width, 2)}}"
