"""Thoughts, calls and the ends of turns, in published chat templates. TRL carries copies."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from env_runners.episodes.env_info import MESSAGE
from env_runners.episodes.tool_templates import find_call_parser
from env_runners.episodes.tools import ToolEnv
from env_runners.prompts.chat import Context, Turn
from env_runners.prompts.image_loading import decode_image
from env_runners.prompts.turn_delimiters import QUESTION, calling
from learner.models import model_info
from learner.models.tool_schemas import load_tools
from learner.settings.validation import Settings
from rewards.base.errors import InputError
from tests.folders import END, EOS, TEMPLATE, save_tiny_model, tiny_tokenizer
from tests.runs import rollouts
from tests.vision.models import noise

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MARKERS = r"<\|[^<>\s]*?>|<[^<>\s|]+\|>|</?(?:think|tool_call)>|\[/?[A-Z_]{4,}\]"


def book(seats: int, window: bool, price: float, code: str, extras: dict, note: str | None) -> str:
    """Books.

    Args:
        seats: A number.
        window: A flag.
        price: A number.
        code: Text.
        extras: Anything.
        note: Text or nothing.
    """
    return repr((seats, window, price, code, extras, note))


def chat_of(name, response_template=None, **keys):
    """All its markers are special tokens, and no config names the one that ends a turn."""
    folder = Path(find_spec("trl").origin).with_name("chat_templates")
    tokenizer = tiny_tokenizer(template := (folder / f"{name}.jinja").read_text())
    tokenizer.add_tokens(sorted(set(re.findall(MARKERS, template))), special_tokens=True)
    tokenizer.response_template = response_template
    ends = ["</s>", "<|user|>", "<|observation|>"] if name.startswith("glm") else ["</s>"]
    generation = GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids(ends))
    return model_info._chat(Settings(**keys), tokenizer, None, generation)


def tool_env(chat):
    tools, schemas = load_tools(Settings(tools=[book]))
    return ToolEnv(tools, schemas, find_call_parser(chat, schemas))


@pytest.mark.parametrize(
    "name",
    [
        *("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_coder", "llama3_2"),
        *("nemotron_3_nano", "gptoss", "gemma4", "gemma4_v10", "glm4moe", "glm5"),
    ],
)
def test_a_call_is_read_back_and_answered_as_the_template_would(name):
    chat = chat_of(name, tools=[book])
    first = {"code": "007", "extras": {"a": [True, None, {"b": 1.5}]}, "note": None}
    first |= {"price": -2.5, "seats": 3, "window": True}
    calls = [first, first | {"code": "true", "note": "two\nlines", "window": False}]
    calls = calls[: 1 if name in ("llama3_2", "gptoss") else 2]
    reply = calling([("book", arguments) for arguments in calls])
    whole = chat.render([QUESTION, reply], add_generation_prompt=False)
    opening = re.search(
        r"<\|?tool_call>| to=functions|\{\"name\": \"book\", \"parameters\": \{\"c",
        whole[whole.rindex("?") :],
    )
    ids = chat.tokenizer.encode(
        whole[whole.rindex("?") :][opening.start() :].rstrip(), add_special_tokens=False
    )

    results, _, _, _, info = tool_env(chat).step(chat.decode(ids))
    assert [result["content"] for result in results] == [book(**arguments) for arguments in calls]
    assert not info["invalid_action"] and info[MESSAGE]["content"] == ""
    if name.startswith("glm"):  # Its model ends a call with what begins the result.
        ids += chat.tokenizer.encode("<|observation|>", add_special_tokens=False)
    assert ids[-1] in chat.eos_ids
    followed = chat.tokenizer.decode(chat.append_turn(Context(ids), Turn(results)).ids)
    assert chat.render([QUESTION, reply, *results]).endswith(followed)


def test_gpt_oss_may_name_its_tool_after_the_channel():
    arguments = {"seats": 1, "window": True, "price": 1, "code": "", "extras": {}, "note": None}
    thought = "<|channel|>analysis<|message|>Maybe to=functions.other<|message|>{}<|end|>"
    header = (
        "<|start|>assistant<|channel|>commentary to=functions.book <|constrain|>json<|message|>"
    )
    env = tool_env(chat_of("gptoss", tools=[book]))
    (result,), *_, info = env.step(thought + header + json.dumps(arguments))
    assert (result["content"], info[MESSAGE]["content"]) == (book(**arguments), thought)
    assert env.step(thought + header + json.dumps(arguments)[:20])[4]["invalid_action"]


def test_a_form_of_call_is_refused_unless_the_tokenizer_declares_it():
    with pytest.raises(InputError, match=r"can't read back.*TOOL_CALLS"):
        tool_env(chat_of("mistral_medium_3_5", tools=[book]))
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    field = {"open_pattern": r"\[TOOL_CALLS\](?P<name>\w+)\[ARGS\]", "content": "json"}
    field |= {"close_pattern": r"(?=\[TOOL_CALLS\]\w+\[ARGS\]|</s>|$)", "transform": call}
    declared = {"start_anchor": "[/INST]", "fields": {"tool_calls": field | {"repeats": True}}}
    assert (
        tool_env(chat_of("mistral_medium_3_5", declared, tools=[book]))._parser.template == declared
    )


@pytest.mark.parametrize(
    ("name", "ends", "after"),
    [
        (
            "gptoss",
            ["<|return|>", "<|call|>"],
            "<|start|>user<|message|>hi<|end|><|start|>assistant",
        ),
        ("qwen2_5", ["<|im_end|>"], "\n<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"),
        ("phi3", ["<|end|>"], "\n<|user|>\nhi<|end|>\n<|assistant|>\n"),
    ],
)
def test_a_turn_ends_at_the_templates_token_and_gets_no_second_closer(name, ends, after):
    chat = chat_of(name)
    assert chat.eos_ids == {EOS, *chat.tokenizer.convert_tokens_to_ids(ends)}
    for last in chat.eos_ids:
        assert chat.tokenizer.decode(chat.append_turn(Context([last]), Turn("hi")).ids[1:]) == after


def save_reciter(folder, words, template=TEMPLATE, eos=(EOS, END)):
    """A real model that says `words`, one token each, whatever it is asked."""
    save_tiny_model(folder, template=template, tie_word_embeddings=False)
    tokenizer, model = tiny_tokenizer(template), AutoModelForCausalLM.from_pretrained(folder)
    tokenizer.add_tokens([word for word in words if word[0] != "<"])
    tokenizer.add_tokens([word for word in words if word[0] == "<"], special_tokens=True)
    ids = tokenizer.convert_tokens_to_ids(words)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_(1.0 if "norm" in name else 0.0)
        model.model.embed_tokens.weight[:, 0] = 1
        for place, token in enumerate(ids):
            model.lm_head.weight[token, place] = 10
            model.model.embed_tokens.weight[token] = torch.eye(64)[place + 1]
    model.generation_config.eos_token_id = list(eos)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def seen_by_rewards(build, tmp_path, words, **keys):
    def seen(completions, prompt_messages, log_extra):
        log_extra(
            "seen",
            [
                [text, chat[-1]["role"]]
                for text, chat in zip(completions, prompt_messages, strict=True)
            ],
        )
        return [0.0] * len(completions)

    keys = {
        "dataset": [{"question": "6*7?", "answer": "42"}],
        "rewards": [seen, "math_answer"],
    } | keys
    folder = save_reciter(tmp_path / "model", words)
    result = build(model_id=folder, output_dir=tmp_path / "run", **keys).train()
    return result["reward"], json.dumps(rollouts(tmp_path / "run")[0][0]["completions"][0])


@pytest.mark.parametrize(
    "markers", [("<think>", "</think>"), ("<|channel>thought", "<channel|>")], ids=str
)
def test_a_thoughts_special_tokens_reach_rewards_and_rollouts(build, tmp_path, markers):
    words = [markers[0], "6*7=42", markers[1], "42", "<|end|>"]
    reward, stored = seen_by_rewards(build, tmp_path, words)
    assert (reward, stored.count(f'"{"".join(words[:-1])}"')) == (1, 2)


def test_a_thought_that_the_template_opened_and_the_model_never_closed_is_no_answer(
    build, tmp_path
):
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    reward, stored = seen_by_rewards(build, tmp_path, ["6*7=42", "<|end|>"], **thinking)
    assert (reward, stored.count('"<think>6*7=42"')) == (0, 2)


def test_a_last_assistant_message_is_refused_unless_it_is_a_prefill(build, tmp_path):
    chat = [{"role": "user", "content": "6*7?"}, {"role": "assistant", "content": "It is 4"}]
    rows = [{"prompt": chat, "answer": "42"}]
    with pytest.raises(InputError, match=r"row 1: the chat ends with an assistant.*continue_final"):
        build(dataset=rows)
    keys = {"dataset": rows, "continue_final_message": True}
    reward, stored = seen_by_rewards(build, tmp_path, ["2.", "<|end|>"], **keys)
    assert (reward, '["It is 42.", "user"]' in stored) == (1, True)
    prefilling = model_info.inspect_model(Settings(model_id=str(tmp_path / "model"), **keys)).chat
    assert prefilling.tokenizer.decode(prefilling.begin(Turn(chat)).ids).endswith(":It is 4")


@pytest.mark.parametrize("named_by", ["template", "tokenizer"])
def test_a_base_model_stops_at_its_new_templates_token_and_so_does_its_export(
    build, tmp_path, engine_name, named_by
):
    folder = save_reciter(tmp_path / "base", ["42", "<|im_end|>", "more", "</s>"], None, [EOS])
    if named_by == "tokenizer":
        config = Path(folder, "tokenizer_config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token": "<|im_end|>"}))
    keys = {"model_id": folder, "chat_template": CHATML, "engine": engine_name, "iterations": 1}
    assert build(output_dir=tmp_path / "run", **keys).train()["completions/mean_length"] == 2
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model")
    assert exported.generate(torch.tensor([[9]]), max_new_tokens=6).shape == (1, 3)


def test_a_closer_that_is_no_token_is_warned_of(build, said):
    build(chat_template=CHATML)
    assert sum("ends a reply with <|im_end|>, which isn't" in line for line in said()) == 1


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("Is <image> like <image>?", "<s>user:Is {0} like {0}?<|end|>assistant:"),
        ("user:<image>Or <image>?<|end|>assistant:", "<s>user:{0}Or {0}?<|end|>assistant:"),
    ],
)
def test_an_image_mark_in_a_string_is_the_images_place(vlm_folder, prompt, expected):
    chat = model_info.inspect_model(Settings(model_id=vlm_folder("qwen3_vl"))).chat
    images = [decode_image(noise(seed)) for seed in range(2)]
    shown = chat.tokenizer.decode(chat.begin(Turn(prompt, images)).visual.compact)
    assert shown == expected.format("<|vision_start|><|image_pad|><|vision_end|>")
    with pytest.raises(InputError, match=r"has 2 of the placeholder .* and 1 images"):
        chat.begin(Turn(prompt, images[:1]))
