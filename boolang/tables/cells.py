"""A workbook's cell that is not text: what a prompt gets of it, and what an export gives back."""

import re
from datetime import datetime, timedelta
from decimal import Decimal

EPOCH = datetime(1899, 12, 30)  # of a spreadsheet's count of days
Format = int | str  # the number of a built-in one, or a code

# ECMA-376, 18.8.30, with the East Asian and Thai ones.
_DATES = {*range(14, 23), *range(27, 37), *range(45, 48), *range(50, 59), *range(71, 82)}
_DURATIONS = {46, 79}
_NOT_A_FIELD = re.compile(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]|general|e[-+]', re.I)


class Valued(str):
    """A number, date or truth value. It is its text, and keeps what an export needs."""

    value: float
    number_format: Format

    @classmethod
    def of(cls, text: str, value: float, number_format: Format = 0) -> "Valued":
        made = cls(text)
        made.value, made.number_format = value, number_format
        return made


class Uncalculated(str):
    """A formula that was saved with no value. Only a row that needs it fails."""

    reason: str


def number_cell(digits: str, number_format: Format, first_day: int = 0) -> Valued:
    """`first_day` is where the workbook starts counting dates."""
    value = int(digits) if digits.lstrip("-").isdigit() else float(digits)
    fields = _NOT_A_FIELD.sub("", number_format) if isinstance(number_format, str) else ""
    if number_format in _DURATIONS or "[" in fields:
        minutes, seconds = divmod(round(abs(value) * 86_400), 60)
        text = f"{'-' * (value < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    elif (number_format in _DATES or re.search("(?i)[ymdhse]", fields)) and 0 <= value < 2.9e6:
        value += first_day * (value >= 1)
        text = _moment(value)
    else:  # a spreadsheet keeps 15 digits
        text = str(value) if isinstance(value, int) else f"{Decimal(f'{value:.15g}'):f}"
        if re.fullmatch("0+", fields) and text.isdigit():  # a code, such as 007
            text = text.zfill(len(fields))
    return Valued.of(text, value, number_format)


def _moment(days: float) -> str:
    # Spreadsheets count a 29 February 1900, which there was not.
    moment = EPOCH + timedelta(days=1 <= days < 60, milliseconds=round(days * 86_400_000))
    text = moment.isoformat(" ", "milliseconds").removesuffix(".000")
    return text.partition(" ")[2] if days < 1 else text.removesuffix(" 00:00:00")
