import pytest

from env_runners.prompts.chat import Chat, Context, Turn
from rewards.base.errors import InputError
from tests.folders import BOS, END, EOS, TEMPLATE, tiny_tokenizer

USER = [{"role": "user", "content": "hi"}]


def chat(template=TEMPLATE, ending="", **fields):
    return Chat(tiny_tokenizer(template, ending), frozenset({EOS, END}), **fields)


def rendered(chat, prompt):
    return chat.tokenizer.decode(chat.begin(Turn(prompt)).ids)


@pytest.mark.parametrize("prompt", [USER, "hi", "<s>user:hi<|end|>assistant:"])
@pytest.mark.parametrize("ending", ["", "</s>"])
def test_every_kind_of_prompt_has_one_bos_and_no_eos(prompt, ending):
    ids = chat(ending=ending).begin(Turn(prompt)).ids
    assert (ids[0], ids.count(BOS), ids.count(EOS)) == (BOS, 1, 0)


def test_the_system_prompt_goes_to_chats_that_have_none():
    brief = chat(system_prompt="Brief.")
    assert rendered(brief, USER) == "<s>system:Brief.<|end|>user:hi<|end|>assistant:"
    assert "Brief" not in rendered(brief, [{"role": "system", "content": "Own."}, *USER])
    assert rendered(brief, "hi") == "<s>hi"


def test_template_arguments_pass_through():
    assert rendered(chat(template_kwargs={"enable_thinking": True}), USER).endswith("<think>")


def test_a_missing_or_refusing_template_is_explained():
    with pytest.raises(InputError, match="Set chat_template"):
        chat(template=None).begin(Turn(USER))
    with pytest.raises(InputError, match="refused the messages: no"):
        chat(template="{{ raise_exception('no') }}").begin(Turn(USER))


def test_a_role_that_the_template_leaves_out_is_refused():
    picky = chat("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
    with pytest.raises(InputError, match="'human'"):
        picky.begin(Turn([{"role": "human", "content": "hello"}]))


@pytest.mark.parametrize(("last", "closing"), [(END, ""), (EOS, ""), (70, "<|end|>")])
def test_a_reply_is_closed_once_before_the_next_turn(last, closing):
    text = chat().tokenizer.decode(chat().append_turn(Context([last]), Turn(USER)).ids[1:])
    assert text == f"{closing}user:hi<|end|>assistant:"
