"""Tells secrets from other values, by their names and by their forms."""

import re
from base64 import b64encode
from functools import lru_cache
from urllib.parse import unquote


def _any_of(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


# These patterns match names in snake_case. After an issuer, `_key` or `_token` names a secret.
_ISSUERS = _any_of(
    """api access secret private auth bearer bot refresh session oauth security signing license
    encryption subscription account admin master client consumer app service ssh sas csrf jwt
    personal db database smtp mail proxy redis mysql postgres pg hf hub huggingface github gh gitlab
    slack discord telegram openai anthropic gemini google azure aws mistral cohere groq together
    openrouter deepseek wandb stripe"""
)
_NO_ISSUERS = _any_of(
    """eos bos pad padding unk sep cls mask eot stop start begin end special image img video audio
    vision think thinking reasoning turn tool call answer label target yes no true false positive
    negative first second last next max min per num n sort group cache primary foreign public
    partition prompt question response completion input output text column row data reward score
    metric obs observation action state info task lookup index dict forward backward on must"""
)
_ALWAYS = re.compile(
    r"\w*(?:secret|password|passwd|passphrase|passcode|authorization|credential|cookie)s?"
    rf"|(?:\w+_)?(?:pwd|creds|auth|bearer|jwt|webhook(?:_url)?|{_ISSUERS}_?(?:key|token|pass|pat))"
    r"|(?:\w+_)?(?:api|access|secret|auth)_?(?:keys|tokens)|pass"
)
_NEVER = re.compile(rf"(?:\w+_)?{_NO_ISSUERS}_(?:key|token|pass)")
_SUFFIX = re.compile(r"(?:_?\d+|_(?:value|str|string|header|b64|base64|base|prod|dev|backup))+$")
_COLLECTION = re.compile(r"\w*(?:secret|password|credential|cred|cookie|key|token)s")
_PROSE = re.compile(r"(?:\w+_)?(?:prompt|template|rubric|instructions?|description|pattern|regex)")

# And these match values.
_SPECIAL_TOKEN = re.compile(r"\s*(?:<.*>|\[.*\]|\W+)\s*")  # `</s>`, `[PAD]`
_SHORT_WORD = re.compile(r"\s*[^\W\d_]{0,5}\s*")  # `Yes`, `DONE`
_IDENTIFIER = re.compile(r"[A-Za-z]+\d{0,2}(?:[_./][A-Za-z]*\d{0,2})*")  # `gold_answer`, `obs.v2`
_PREFIX = re.compile(r"(?:sk|pk|rk|xox[a-z])-|(?:sk|gh[a-z]|hf|gsk)_|AIza|AKIA")
_USERINFO = re.compile(
    # A password may hold a slash, unless it could be a port that a path follows.
    r"(?P<scheme>\w{0,32})://(?P<user>[^\s/:@?#]{0,1024})"
    r"(?::(?P<password>[^\s/]{0,1024}|(?!\d*/)[^\s@]{1,1024}))?(?=@)"
)
_TOKEN_SCHEMES = ("http", "https", "ws", "wss", "redis", "rediss", "nats")  # Not ssh or abfs.
_QUERY = re.compile(r"[?&#](?P<name>[\w.-]{1,64})=(?P<value>[^\s&#'\"]+)")
_PAIR = re.compile(  # in a DSN or a command
    r"(?<![^\s;])(?P<name>[\w.-]{1,64}) ?= ?(?=(?P<value>'[^']*'|\"[^\"]*\"|\{[^}]*\}|[^\s;]+))"
)
_JSON_PAIR = re.compile(r'"(?P<name>[\w.-]{1,64})": ?"(?P<value>(?:[^"\\]|\\.)+)"')
_HEADER = re.compile(r"^(?P<name>[\w-]{1,64}): *(?P<value>.+)$", re.MULTILINE)
_FORMS = (  # secrets under any name
    re.compile(r"\bBearer (?P<value>(?=[\w.~+/=-]{0,64}\d)[\w.~+/=-]+)"),
    re.compile(rf"(?<![\w/-])(?P<value>(?:{_PREFIX.pattern})(?=[\w-]{{0,64}}[A-Z])[\w-]{{20,}})"),
    re.compile(r"^\w+:(?P<value>\S+)@tcp\("),  # a DSN of Go's
    re.compile(r"PRIVATE KEY-----\s(?P<value>[\w+/=\s]+)\s-----END"),
)


@lru_cache(maxsize=4096)
def snake_case(name: str) -> str:
    words = re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name[-128:])
    return re.sub(r"[\W_]+", "_", words).strip("_").lower()


@lru_cache(maxsize=4096)
def _stem(name: str) -> tuple[str, bool]:
    """Strip a suffix such as `_2` from a name, and tell whether it always names a secret."""
    stem = _SUFFIX.sub("", snake_case(name))
    return stem, bool(_ALWAYS.fullmatch(stem))


def is_secret(name: str, value: str | int) -> bool:
    """Whether a value is secret: by its name or, if that is unclear as `acme_key` is, its form."""
    name, always = _stem(name)
    if isinstance(value, int):  # YAML reads a password of digits as a number.
        return always and value >= 1000 and "token" not in name
    if always or not name.endswith(("key", "token", "pass")) or _NEVER.fullmatch(name):
        return always
    if name == "token":
        return not _SPECIAL_TOKEN.fullmatch(value)
    if name.endswith(("_token", "_pass")):
        return not (_SPECIAL_TOKEN.fullmatch(value) or _SHORT_WORD.fullmatch(value))
    return name.rpartition("_")[2] == "key" and _looks_like_key(value)


def _looks_like_key(value: str) -> bool:
    if not re.fullmatch(r"[\w.~+/=:-]+", value):
        return False
    if _PREFIX.match(value) or re.search(r"[A-Za-z\d]{20}", value):
        return True
    mixed = re.search(r"\d", value) and re.search(r"[A-Za-z]", value)
    return len(value) >= 8 and bool(mixed) and not _IDENTIFIER.fullmatch(value)


def holds_secrets(name: str) -> bool:
    """Whether all values of a mapping under this name are secrets, as those of `cookies` are."""
    return bool(_COLLECTION.fullmatch(name := snake_case(name)) and _ALWAYS.fullmatch(name))


def is_prose(name: str) -> bool:
    """Whether it names text for a model, in which `password=...` is only an example."""
    return bool(_PROSE.fullmatch(snake_case(name)))


def are_headers(name: str) -> bool:
    return snake_case(name).endswith(("header", "headers"))


def find_in_text(name: str, text: str, mark: str) -> tuple[str, set[str]]:
    """Return the text with `mark` in place of each secret, and those secrets."""
    if text and is_secret(name, text):
        return mark, _parts(text) | find_in_text("", text, mark)[1]
    if len(text) < 20 and text.isalnum():  # A config may have a long list of words.
        return text, set()
    spans: list[tuple[int, int]] = []
    found: set[str] = set()
    pairs = [_HEADER] if are_headers(name) else []
    pairs += [] if is_prose(name) else [_PAIR, _JSON_PAIR]
    for match in (match for pattern in pairs for match in pattern.finditer(text)):
        if is_secret(match["name"], match["value"].strip("'\"{}")):
            spans.append(match.span("value"))
    spans += [match.span("value") for form in _FORMS for match in form.finditer(text)]
    for match in _QUERY.finditer(text) if "://" in text or not is_prose(name) else ():
        signs = snake_case(match["name"]).rpartition("_")[2] in ("sig", "signature")
        if signs or match["name"].lower() == "key" or is_secret(match["name"], match["value"]):
            spans.append(match.span("value"))
    for match in _USERINFO.finditer(text) if "://" in text else ():
        user, password = match["user"], match["password"]
        if password:
            spans.append(match.span("password"))
            found.add(b64encode(unquote(f"{user}:{password}").encode(errors="replace")).decode())
        # In `TOKEN:x-oauth-basic@`, it is the user that is secret.
        is_token = not password or (len(user) >= 20 and _looks_like_key(user))
        if user and is_token and match["scheme"].lower() in _TOKEN_SCHEMES:
            spans.append(match.span("user"))
    shown, done = "", 0
    for start, end in sorted(spans):
        found |= _parts(text[start:end]) | {unquote(text[start:end])}
        shown += text[done:start] + mark if start >= done else ""
        done = max(done, end)
    return shown + text[done:], found


def _parts(secret: str) -> set[str]:
    """Return a secret and the pieces of it that code may print separately."""
    secret = secret.strip()
    parts = {secret, secret.strip("'\"{}")}
    if match := re.fullmatch(r"(?:bearer|basic|token|bot|apikey) +(\S+)", secret, re.IGNORECASE):
        parts.add(match[1])
    parts.update(re.findall(r"(?:^|; ?)[\w.-]+=([^;\s]{8,})", secret))  # a Cookie header's values
    parts.update(re.findall(r"^[\w.@-]+:([^\s/]{8,})$", secret))  # user:password
    parts.update(re.findall(r"^[\w+/=]{16,}", secret, re.MULTILINE) if "\n" in secret else ())
    return parts
