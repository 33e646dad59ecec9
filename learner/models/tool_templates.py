"""The key `tools`: what a model is told about them, and whether its template can carry them."""

from collections.abc import Callable
from typing import Any

from transformers.utils import get_json_schema

from env_runners.episodes.tools import as_tool_call, parse_call, split_calls
from env_runners.prompts.chat import Chat, Context, Turn
from learner.settings.validation import Settings
from rewards.errors import InputError
from rewards.user_code.loading import load


def load_tools(settings: Settings) -> tuple[dict[str, Callable[..., Any]], dict[str, Any]]:
    """The functions and their JSON schemas, by name."""
    functions = [load(tool) if isinstance(tool, str) else tool for tool in settings.tools]
    tools = {getattr(function, "__name__", ""): function for function in functions}
    if len(tools) < len(functions) or not all(name.isidentifier() for name in tools):
        raise InputError("tools must be functions, each with a name of its own.")
    try:
        return tools, {name: get_json_schema(tool)["function"] for name, tool in tools.items()}
    except Exception as error:  # transformers' errors for these share no base class.
        raise InputError(
            f"tools: {error}\nA tool needs type hints, and a docstring with an `Args:` section."
        ) from None


def check_tool_template(chat: Chat, schemas: dict[str, Any]) -> None:
    """Many templates leave tools out in silence, or teach a form of call that we can't read."""
    question = {"role": "user", "content": "?"}
    call = next(iter(schemas)), {"argument": "value"}
    reply = {"role": "assistant", "content": "", "tool_calls": [as_tool_call(call)]}
    prompt = chat.render([question])
    written = chat.render([question, reply], add_generation_prompt=False)
    written = written[len(chat.render([question], add_generation_prompt=False)) :]
    text = chat.decode(chat.tokenizer.encode(written, add_special_tokens=False))
    # The text still begins with the role's name.
    attempts = split_calls(text)[1] or split_calls(text[max(0, text.find("{")) :])[1]
    answered = chat.follow(Context([0]), Turn([{"role": "tool", "content": "0result0"}]))
    try:
        readable = [parse_call(attempt, schemas) for attempt in attempts] == [call]
    except ValueError:
        readable = False
    if not all(name in prompt for name in schemas):
        fault = "doesn't describe tools"
    elif not readable:
        fault = f"writes tool calls in a form that Cohort can't read ({written[-200:]!r})"
    elif "0result0" not in chat.tokenizer.decode(answered.ids):
        fault = "leaves out tools' results"
    else:
        return
    raise InputError(
        f"tools is set, but the model's chat template {fault}. Use a model that was trained with "
        "tools, or set chat_template."
    )
