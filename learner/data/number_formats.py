"""Applies a spreadsheet's number format to a value, giving the text that a CSV export holds."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from typing import Any

from rewards.base.errors import InputError

_SECTION = re.compile(r'(?:"[^"]*"|\\.|[^;])*')
_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|y+|m+|d+|h+|s+'
    r"|(?:[#0]+ +)?[#0?]+/(?:[#?]+|\d+)|\.?[#0?][#0?,]*(?:\.[#0?]*)?,*(?:e[+-]0+)?|.",
    re.IGNORECASE | re.DOTALL,
)
# A spreadsheet shows these two in its reader's own order of day and month.
_LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)


def as_shown(value: Any, number_format: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    sections = [match[0] for match in _SECTION.finditer(number_format) if match[0]] or ["General"]
    if isinstance(value, date | time | timedelta):
        return _format_date(value, _TOKEN.findall(_LOCAL_DATES.get(sections[0], sections[0])))
    if re.search(r"\[[<>=]", number_format):
        raise InputError(f"the format {number_format!r} has a condition. Format it as General.")
    # Spreadsheets keep 15 digits, so 0.1 + 0.2 is 0.3.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    if number < 0 and len(sections) > 1 and "@" not in sections[1]:
        return _format_number(-number, _TOKEN.findall(sections[1]))
    tokens = _TOKEN.findall(sections[2 if number == 0 and len(sections) > 2 else 0])
    return "-" * (number < 0) + _format_number(abs(number), tokens)


def _literal(token: str) -> str:
    if token[0] == "[":  # A currency, as in [$EUR-407], or else a colour.
        return token[2:-1].partition("-")[0] if token[1] == "$" else ""
    if token[0] in "_*":  # padding
        return ""
    return token.strip('"') if token[0] == '"' else token[-1] if token[0] == "\\" else token


def _format_number(number: Decimal, tokens: list[str]) -> str:
    number *= 100 ** tokens.count("%")
    parts = list(map(_literal, tokens))
    places = [at for at, token in enumerate(tokens) if re.match(r"(?i)\.?[#0?]|general|@", token)]
    if len(places) > 1:  # One number's digits in groups, as in 000-0000.
        if not all(re.fullmatch("[#0]+", tokens[at]) for at in places):
            raise InputError(f"the format {''.join(tokens)!r} can't be read. Format it as General.")
        digits = _fixed(number, "".join(tokens[at] for at in places))
        for at in reversed(places[1:]):
            digits, parts[at] = digits[: -len(tokens[at])], digits[-len(tokens[at]) :]
        parts[places[0]] = digits
    elif places:
        parts[places[0]] = _digits(number, tokens[places[0]].lower())
    return "".join(parts).strip()


def _digits(number: Decimal, pattern: str) -> str:
    if pattern in ("general", "@"):
        return f"{number.normalize(_EXACT):f}"
    if "/" in pattern:
        return _fraction(number, pattern)
    if "e" not in pattern:
        return _fixed(number, pattern)
    mantissa, _, exponent = pattern.partition("e")
    step = len(mantissa.partition(".")[0]) or 1
    power = number.adjusted() // step * step if number else 0
    if Decimal(_fixed(number.scaleb(-power), mantissa) or 0) >= 10**step:
        power += step
    return f"{_fixed(number.scaleb(-power), mantissa)}E{power:+0{len(exponent)}}"


def _fixed(number: Decimal, pattern: str) -> str:
    bare = pattern.rstrip(",")  # Each comma at the end divides by a thousand.
    before, _, after = bare.partition(".")
    number = number.scaleb(-3 * (len(pattern) - len(bare)))
    rounded = number.quantize(Decimal(1).scaleb(-len(after)), context=_EXACT)
    whole, _, decimals = format(rounded, ",f" if "," in before else "f").partition(".")
    decimals = decimals.rstrip("0").ljust(after.count("0"), "0")
    return whole.lstrip("0").zfill(before.count("0")) + f".{decimals}" * bool(decimals)


def _fraction(number: Decimal, pattern: str) -> str:
    below = pattern.partition("/")[2]
    if below.isdigit() and int(below):
        top, bottom = round(number * int(below)), int(below)
    else:
        top, bottom = Fraction(number).limit_denominator(10 ** len(below) - 1).as_integer_ratio()
    if " " not in pattern:
        return f"{top}/{bottom}"
    whole, top = divmod(top, bottom)
    return f"{whole or ''} {top}/{bottom}".strip() if top else str(whole)


def _format_date(value: date | time | timedelta, tokens: list[str]) -> str:
    elapsed = value if isinstance(value, timedelta) else timedelta()
    if isinstance(value, timedelta):
        value = datetime(1900, 1, 1) + value
    elif isinstance(value, time):
        value = datetime.combine(date(1900, 1, 1), value)
    elif not isinstance(value, datetime):
        value = datetime.combine(value, time())
    codes = [token.lower() for token in tokens]
    units = {at: code.strip("[]")[0] for at, code in enumerate(codes) if _is_unit(code)}
    parts = list(map(_literal, tokens))
    for at, code in enumerate(codes):
        if code == "am/pm":
            parts[at] = "AM" if value.hour < 12 else "PM"
        elif re.fullmatch(r"\.0+", code):
            parts[at] = f".{value.microsecond:06}"[: len(code)]
        elif at in units and code[0] == "[":
            seconds = {"h": 3600, "m": 60, "s": 1}[units[at]]
            parts[at] = f"{int(elapsed.total_seconds() // seconds):0{len(code) - 2}}"
        elif at in units:
            before = [unit for other, unit in units.items() if other < at][-1:]
            after = [unit for other, unit in units.items() if other > at][:1]
            parts[at] = _date_field(
                value, code, before == ["h"] or after == ["s"], "am/pm" in codes
            )
    return "".join(parts).strip()


def _is_unit(code: str) -> bool:
    return re.fullmatch(r"y+|m+|d+|h+|s+|\[(?:h+|m+|s+)\]", code) is not None


def _date_field(value: datetime, code: str, m_is_minutes: bool, twelve_hours: bool) -> str:
    if code[0] == "y":
        return f"{value:%Y}" if len(code) > 2 else f"{value:%y}"
    if len(code) > 2 and code[0] in "md":
        short, long = ("%b", "%B") if code[0] == "m" else ("%a", "%A")
        return value.strftime(short if len(code) == 3 else long)
    number = {
        "m": value.minute if m_is_minutes else value.month,
        "d": value.day,
        "h": (value.hour % 12 or 12) if twelve_hours else value.hour,
        "s": value.second,
    }[code[0]]
    return f"{number:0{min(len(code), 2)}}"
