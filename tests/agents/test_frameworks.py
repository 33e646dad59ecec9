"""Agents as each framework's quick start writes them, with a tool and a typed result."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from learner.cli.check import findings
from tests.episodes.test_envs import GAP
from tests.episodes.test_tools import TEMPLATE, call
from tests.folders import END, save_tiny_model, tiny_tokenizer
from tests.runs import KEYS, ROWS, rollouts

FILES = sorted(Path(__file__).with_name("quick_starts").glob("with_*.py"))


@pytest.fixture(scope="module")
def divider(tmp_path_factory):
    """A real model that calls `divide`, and after a result gives either answer in any form."""
    template = TEMPLATE.replace(
        "assistant:", "assistant{{ '!' if messages[-1].role == 'tool' else ':' }}"
    )
    folder = save_tiny_model(
        tmp_path_factory.mktemp("divider"), tie_word_embeddings=False, max_position_embeddings=2048
    )
    tokenizer, model = tiny_tokenizer(template), AutoModelForCausalLM.from_pretrained(folder)
    answers = [
        text
        for whole in (True, False)
        for text in (json.dumps({"whole": whole}), call("final_result", whole=whole))
    ]
    tokenizer.add_tokens(texts := [call(a=6, b=4), *answers])
    asks, *ends = tokenizer.convert_tokens_to_ids(texts)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_(1.0 if "norm" in name else 0.0)
        embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
        embedding[:, 0] = 1
        for state, token in enumerate(tokenizer.convert_tokens_to_ids([":", "!"]), 1):
            embedding[token] = torch.eye(64)[state]
        head[END, 0] = head[asks, 1] = head[ends, 2] = 4
        for parameter in model.parameters():
            parameter += 0.005 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_check_gives_a_typed_agent_replies_that_it_can_parse(divider):
    file = FILES[0].with_name("with_anthropic.py")
    keys = {"agent": f"{file}:solve", "rewards": [], "model_id": divider, "dataset": ROWS}
    shown = "\n".join(findings(KEYS | keys | {"max_turns": 30}))
    assert "ended as terminated" in shown and "raised" not in shown


@pytest.mark.cluster
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_quick_start_trains_unmodified(build, divider, file, tmp_path, said):
    keys = {"agent": f"{file}:solve", "rewards": [], "model_id": divider, "output_dir": tmp_path}
    result = build(**keys, prompts_per_iteration=1, num_generations=8).train()
    assert result["episodes/failed"] == 0, said()
    assert not [line for line in said() if "refused" in line]
    assert result[GAP] < 1e-4 < result["grad_norm"]
    ((group,),) = rollouts(tmp_path)
    for one in group["completions"]:
        asked, result, answer = one["messages"]
        assert asked["tool_calls"][0]["function"] == {
            "name": "divide",
            "arguments": {"a": 6, "b": 4},
        }
        assert (result["role"], result["content"]) == ("tool", "1.5")
        assert one["reward"] == ("true" in json.dumps(answer))
        first, second = one["calls"]
        assert second["follows"] == first["reply"]
