"""Sends one request to a judge's server, waits out an outage, and parses the response."""

import json
import time
from email.utils import mktime_tz, parsedate_tz
from itertools import count
from typing import Any, NamedTuple

import openai

from rewards.workers import outage_wait

BUSY = (429, 502, 503, 504, 529)
LONGEST_PAUSE_S = 30


class Verdict(NamedTuple):
    text: str
    thought: str = ""  # if the server has taken it out of the text
    error: str = ""  # why the text can't be trusted for a score


def connect(base_url: str, api_key: str) -> openai.AsyncOpenAI:
    """Make a client that retries failed requests, but leaves a busy server to `ask`."""

    # The client's own waits count against the time limit, and last at most two minutes.
    async def no_retry_if_busy(response: Any) -> None:
        if response.status_code in BUSY:
            response.headers["x-should-retry"] = "false"

    http_client = openai.DefaultAsyncHttpxClient(event_hooks={"response": [no_retry_if_busy]})
    return openai.AsyncOpenAI(base_url=base_url, api_key=api_key, http_client=http_client)


async def ask(client: openai.AsyncOpenAI, request: dict[str, Any], max_wait_s: float) -> Verdict:
    """Send a request, and wait up to `max_wait_s` outside the time limit for a busy server."""
    judge, start = f"The judge {request['model']}", time.monotonic()
    for attempt in count():
        try:
            response = await client.chat.completions.with_raw_response.create(**request)
            break
        except openai.APIError as error:
            reason = str(error).replace(client.api_key, "<key>")  # Servers quote what they refuse.
            if error.code == "insufficient_quota":
                raise outage_wait.GaveUp(f"{judge} has no credit left: {reason:.300}") from None
            if not isinstance(error, openai.APIStatusError) or error.status_code not in BUSY:
                return Verdict("", error=f"The request to the judge failed: {reason:.500}")
            pause = max(_retry_after(error.response.headers), min(2**attempt / 2, LONGEST_PAUSE_S))
            if time.monotonic() + pause - start > max_wait_s:
                raise outage_wait.GaveUp(
                    f"{judge} stays busy past its max_wait_s ({max_wait_s:g} s): {reason:.300}"
                ) from None
            notice = f"{judge} answers {error.status_code}, so scoring waits for it."
            await outage_wait.wait(pause, notice)
    verdict = _parse_verdict(response.text)
    return verdict._replace(error=verdict.error.replace(client.api_key, "<key>"))


def _retry_after(headers: Any) -> float:
    """Parse the Retry-After header, which holds seconds or a date, into seconds."""
    value = headers.get("retry-after", "0").strip()
    if value.replace(".", "", 1).isdecimal():
        return float(value)
    return mktime_tz(date) - time.time() if (date := parsedate_tz(value)) else 0


def _parse_verdict(body: str) -> Verdict:
    try:
        choice = json.loads(body)["choices"][0]
        message = choice["message"]
        text = str(message.get("content") or "")
    except (ValueError, LookupError, TypeError, AttributeError):
        kind = "a web page" if body.lstrip().startswith("<") else "no completion"
        return Verdict("", error=f"The judge's server answered with {kind}: {body!r:.300}")
    thought = str(message.get("reasoning_content") or message.get("reasoning") or "")
    if message.get("refusal") or choice.get("finish_reason") == "content_filter":
        refusal = message.get("refusal") or "its content filter stopped it"
        return Verdict(text, thought, f"The judge refused: {refusal!r:.300}")
    if choice.get("finish_reason") == "length":
        return Verdict(text, thought, "The judge's reply was cut off. Raise its max_tokens.")
    return Verdict(text, thought)
