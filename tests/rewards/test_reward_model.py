import huggingface_hub.constants
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    PreTrainedTokenizerFast,
)
from trl.rewards import accuracy_reward, think_format_reward

from learner.plan.task_parts import checked_rewards
from learner.settings.validation import Settings
from rewards import reward_model
from rewards.base.errors import InputError
from rewards.base.user_code.pickling import deserialize
from tests.rewards.groups import CHAT, group, scoring

WORDS = ["?", "system", "user", "assistant", "2+2?", "4", "5"]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"


def save(folder, model_class, template=TEMPLATE):
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = model_class(LlamaConfig(vocab_size=7, num_hidden_layers=1, num_labels=1, **sizes))
    model.save_pretrained(folder)
    return lambda *ids: pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-6)


@pytest.mark.cluster
def test_trl_rewards_tensors_and_a_reward_model_run_in_a_worker(tmp_path):
    expected = save(tmp_path, LlamaForSequenceClassification)
    with scoring(
        accuracy_reward,
        think_format_reward,
        {"fn": "reward_model", "args": {"model_id": str(tmp_path)}},
        lambda completions: torch.tensor([0.5, 2], dtype=torch.bfloat16),
        "soft_length_penalty",
        timeout_s=120,
    ) as scorer:
        scores = scorer.score(group(r"<think>a</think>\boxed{4}", "5", solution="$4$"), strict=True)
    assert scores.by_function == {
        "accuracy_reward": [1, 0],
        "think_format_reward": [1, 0],
        "reward_model": [expected(1, 0, 0, 2, 4, 3, 0), expected(1, 0, 0, 2, 4, 3, 6)],
        "lambda": [0.5, 2],
        "soft_length_penalty": [-1, 0],
    }
    assert scores.extras["solution"] == ["$4$"] * 2
    assert scores.notes == []


def test_a_reward_model_without_a_chat_template_gets_a_text_pair(tmp_path):
    expected = save(tmp_path, LlamaForSequenceClassification, template=None)
    reply = [{"role": "assistant", "content": "4"}]
    assert reward_model([CHAT[1:]], [reply], model_id=str(tmp_path)) == [expected(4, 5)]


def test_a_language_model_is_refused_as_a_reward_model(tmp_path):
    save(tmp_path, LlamaForCausalLM)
    with pytest.raises(InputError, match=r"not a reward model.*score\.weight"):
        reward_model([CHAT], [[]], model_id=str(tmp_path))


def test_workers_load_the_commit_of_a_reward_model_that_was_planned(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository, old, new = tmp_path / "models--nobody--rm", "a" * 40, "b" * 40
    expected = save(repository / "snapshots" / old, LlamaForSequenceClassification, template=None)
    save(repository / "snapshots" / new, LlamaForSequenceClassification)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(old)
    entry = {"fn": "reward_model", "args": {"model_id": "nobody/rm"}}
    [reward] = checked_rewards(Settings.parse({"dataset": [], "rewards": [entry]}), True)
    (repository / "refs/main").write_text(new)
    function, options = deserialize(reward.pickled)
    reply = [{"role": "assistant", "content": "4"}]
    assert function([CHAT[1:]], [reply], **options) == [expected(4, 5)]
