"""A demonstration's ids, against episodes and published chat templates."""

import asyncio
import random

import gymnasium as gym
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from env_runners.engines.requests import Completion
from env_runners.episodes.env_episodes import EnvEpisodes
from env_runners.episodes.episode_config import EpisodeConfig
from env_runners.episodes.tool_templates import find_call_parser
from env_runners.prompts.chat import Chat, TooLong, Turn
from env_runners.prompts.demonstrations import DemonstrationEncoder
from env_runners.prompts.row_records import Row
from env_runners.prompts.turn_delimiters import calling
from env_runners.records import Sampling, Task
from learner.models.tool_schemas import load_tools
from learner.settings.validation import Settings
from rewards.base.errors import InputError
from rewards.reasoning import after_thinking
from tests.episodes.test_templates import book, chat_of
from tests.folders import END, EOS, tiny_tokenizer

PLAIN = ["smollm2", "qwen2_5", "llama3_2", "phi4", "phi3_5", "mistral", "cohere", "lfm2"]
THINKING = ["qwen3", "qwen3_5_think", "deepseek_r1_distill", "nemotron_3_nano", "glm4moe", "glm5"]
THINKING += ["gptoss", "olmo3_think"]
CALL = {"code": "007", "extras": {"a": [1]}, "note": None, "price": 2.5, "seats": 3, "window": True}


def user(text):
    return {"role": "user", "content": text}


def reply(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def encode(chat, prompt, limit=None, **columns):
    return DemonstrationEncoder(chat).encode(Row(prompt, columns, "a row"), limit)


def replies_of(encoded):
    return [encoded.context.ids[own.start : own.stop] for own in encoded.replies]


def sampled_path(chat, questions, replies):
    """The path of an episode whose env asks these questions, and whose model writes these ids."""
    asked, written = iter(questions), iter(replies)

    class Asking(gym.Env):
        def reset(self, seed=None, options=None):
            return next(asked), {}

        def step(self, action):
            question = next(asked, None)
            return question, 0.0, question is None, False, {}

    class Dictated:
        async def generate(self, *args):
            ids = next(written)
            return Completion(ids, [0.0] * len(ids), [0] * len(ids))

    config = EpisodeConfig(chat, [], 10, 1, 100_000, Asking, None, len(questions))
    task = Task(0, 0, Row("", {}, "an episode"), 1, Sampling(1000))
    running = EnvEpisodes(config, Dictated()).run_episode(task, 0, Turn(""), {})
    return asyncio.run(running).episode.paths[0]


@pytest.mark.parametrize("name", PLAIN + THINKING)
def test_the_ids_are_those_of_an_episode_with_the_same_replies(name):
    chat, rng = chat_of(name, system_prompt="Be brief."), random.Random(name)
    for turns in (1, 2, 3):
        texts = ["".join(rng.choices("ab 1é\n", k=rng.randint(0, 9))) for _ in range(3 * turns)]
        questions, thoughts, answers = (
            [f"{m}{t}." for t in texts[n::3]] for n, m in enumerate("QTA")
        )
        thinks = [name in THINKING and rng.random() < 0.7 for _ in range(turns)]
        messages = []
        for question, thought, answer, thinking in zip(
            questions, thoughts, answers, thinks, strict=True
        ):
            inline, field = (
                reply(f"<think>\n{thought}\n</think>\n\n{answer}"),
                {"thinking": thought},
            )
            said = rng.choice([inline, reply(answer, **field)]) if thinking else reply(answer)
            messages += [user(question), said]
        encoded = encode(chat, messages)
        path = sampled_path(chat, questions, written := replies_of(encoded))
        assert (path.ids.tolist(), path.sampled.tolist()) == (encoded.context.ids, encoded.trained)
        for own, ids, thought, answer, thinking in zip(
            encoded.replies, written, thoughts, answers, thinks, strict=True
        ):
            assert [token in chat.eos_ids for token in ids] == [False] * (len(ids) - 1) + [True]
            text = chat.reply(encoded.context.ids[: own.start], ids)
            assert (
                after_thinking(text).removeprefix("<|channel|>final<|message|>").strip() == answer
            )
            assert (thought in text) == thinking


@pytest.mark.parametrize("name", [*PLAIN, "qwen3", "qwen3_5_think", "gptoss", "gemma4"])
def test_one_turn_is_the_text_that_the_template_writes(name):
    chat = chat_of(name)
    messages = [user("Why?"), reply("So.", reasoning_content="Hm.", thinking="Hm.")]
    messages = [user("Why?"), reply("So.")] if name in [*PLAIN, "gemma4"] else messages
    text = chat.tokenizer.decode(encode(chat, messages).context.ids)
    if name == "gemma4":  # Its prompt closes an empty thought, which its history leaves out.
        assert text == chat.render(messages[:1]) + "So.<turn|>"
    else:
        assert chat.render(messages, add_generation_prompt=False).startswith(text)
        assert "So." in text


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "llama3_2", "gptoss", "glm4moe"]
)
def test_a_call_is_trained_as_the_run_would_parse_it_and_its_result_is_not(name):
    chat, (_, schemas) = chat_of(name, tools=[book]), load_tools(Settings(tools=[book]))
    result = {"role": "tool", "name": "book", "content": "RESULT"}
    encoded = encode(chat, [user("Book."), calling([("book", CALL)]), result, reply("Done.")])
    first, last = (chat.decode(ids) for ids in replies_of(encoded))
    parser = find_call_parser(chat, schemas)
    assert [parser.parse(one, schemas) for one in parser.split(first)[1]] == [[("book", CALL)]]
    assert "Done." in last and "RESULT" not in first + last
    assert "RESULT" in chat.tokenizer.decode(encoded.context.ids)


def test_a_reply_gets_no_space_from_a_tokenizer_that_starts_each_text_with_one():
    words = ["</s>", "▁", *"aeknsu:\n?", "▁a"]
    core = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, [("▁", "a")]))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    chat = Chat(PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>"), frozenset([0]))
    for prompt, completion in (("ask:", "a"), ("ask:", " a"), ("ask: ", "a")):
        encoded = encode(chat, prompt, completion=completion)
        assert chat.tokenizer.decode(encoded.context.ids) == f"{prompt}{completion}</s>"
        assert encoded.context.ids[: encoded.trained[0]] == chat.begin(Turn(prompt)).ids


@pytest.fixture
def chat():
    return Chat(tiny_tokenizer(), frozenset([EOS, END]))


def test_only_weighted_replies_are_trained_and_what_follows_the_last_is_left_out(chat):
    messages = [user("1"), reply("no", weight=0), user("2"), reply("yes<|end|>\n"), user("3")]
    messages += [reply("no", weight=0), user("4"), reply("too"), user("5")]
    encoded = encode(chat, messages)
    assert chat.tokenizer.batch_decode(replies_of(encoded)) == ["yes<|end|>", "too<|end|>"]
    assert encoded.trained[-1] == len(encoded.context.ids) - 1


def test_a_completion_goes_on_from_a_prefill():
    chat = Chat(tiny_tokenizer(), frozenset([EOS, END]), prefills=True)
    encoded = encode(chat, [user("?"), reply("It is", weight=0), reply(" so.")])
    assert (
        chat.tokenizer.decode(encoded.context.ids) == "<s>user:?<|end|>assistant:It is so.<|end|>"
    )
    assert chat.tokenizer.batch_decode(replies_of(encoded)) == [" so.<|end|>"]


def test_a_demonstration_over_the_limit_is_never_cut(chat):
    messages = [user("?"), reply("A reply."), user("?"), reply("Another.")]
    length = len(encode(chat, messages).context.ids)
    assert len(encode(chat, messages, length).context.ids) == length
    for limit in (length - 1, 20, 3):
        with pytest.raises(TooLong):
            encode(chat, messages, limit)


@pytest.mark.parametrize(
    ("name", "keys", "said", "message"),
    [
        ("smollm2", {}, [reply(" \n")], "is empty"),
        ("smollm2", {}, [reply("<think>Hm.</think>")], "is empty"),
        ("smollm2", {}, [reply("A<|im_end|>B")], r"has <\|im_end\|> inside"),
        ("qwen3", {}, [reply("A", reasoning_content="B<|im_end|>C")], "inside it"),
        ("qwen3", {}, [calling([("book", {"note": "<|im_end|>"})])], "inside it"),
        ("smollm2", {}, [calling([("book", CALL)])], "leaves out a reply's tool calls"),
        ("llama3_2", {}, [calling([("book", CALL)]) | {"content": "Wait."}], "beside its calls"),
        ("gptoss", {}, [calling([("book", CALL)] * 2)], "some of a reply's tool calls"),
        ("phi3_5", {}, [reply("A"), {"role": "tool", "content": "1"}, reply("B")], "results"),
        (
            "qwen3",
            {"chat_template_kwargs": {"enable_thinking": False}},
            [reply("<think>Hm.</think>So.")],
            "Turn thinking on",
        ),
    ],
)
def test_a_reply_that_sampling_could_not_give_is_refused(name, keys, said, message):
    with pytest.raises(InputError, match=message):
        encode(chat_of(name, **keys), [user("?"), *said])
