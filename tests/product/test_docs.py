"""The manual against the code."""

import re
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from learner.settings.key_hints import KEY_HINTS
from learner.settings.validation import Settings
from scripts import config_page, fit_page
from tests.runs import ROWS, lines

ROOT = Path(__file__).parents[2]
PACKAGES = ["learner", "env_runners", "rewards"]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def test_every_key_is_listed_with_its_default():
    rows = re.findall(r"^\| `(\w+)` (?:† )?\| `([^`]*)` \|", page("config"), re.MULTILINE)
    listed = [(key, YAML(typ="safe").load(default)) for key, default in rows]
    assert sorted(listed) == sorted(Settings())


def test_the_config_page_is_what_the_declarations_give():
    assert page("config") == config_page.page(), "Run `make docs`."
    assert all(field.description for field in Settings.model_fields.values())


@pytest.mark.fake_gpu
def test_the_table_of_models_and_cards_is_what_the_plan_gives():
    assert page("fit") == fit_page.page() + "\n", "Run `make docs`."


def test_every_metric_is_listed(build, tmp_path):
    keys = {"beta": 0.1, "eval_dataset": ROWS, "evaluation_interval": 1}
    keys |= {"prompt_selection": "adaptive", "demonstration_epochs": 0, "demonstration_weight": 1}
    keys["demonstrations"] = [{"question": "Why?", "completion": "So."}]
    build(output_dir=tmp_path, **keys).train()
    listed = set()
    for name in re.findall(r"`([^`]+)`", page("metrics")):
        stem, _, endings = name.replace("<name>", "low_ids").rstrip("}").partition("{")
        listed |= {stem + ending for ending in endings.split(",")}
    _, line = lines(tmp_path / "metrics.jsonl")
    assert {key.removeprefix("evaluation/").replace("@1", "@k") for key in line} - listed == set()


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_is_listed(package):
    module = import_module(package)
    for name in module.__all__:
        assert callable(getattr(module, name))
        assert re.search(rf"`({package}\.)?{name}\b", page("interface"))


def test_the_names_that_the_trl_page_translates_are_refused_with_advice():
    table = page("moving").partition("## Names")[2].partition("\n## ")[0]
    names = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|[^|]*", table, re.MULTILINE)))
    assert len(names) > 15
    assert set(names) <= KEY_HINTS.keys()


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_lead_somewhere_and_configs_parse(path):
    text = path.read_text()
    for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", text):
        target = path.parent / name if name else path
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
    for block in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL):
        Settings.parse(YAML(typ="safe").load(block))


def test_the_reading_order_is_as_short_as_it_says():
    order = page("architecture").partition("## Reading order")[2].partition("After those")[0]
    files = re.findall(r"\]\(\.\./([^)]+)\)", order)
    assert "under 2,500 lines" in order
    assert 2000 < sum((ROOT / file).read_text().count("\n") for file in files) < 2500


def test_no_two_classes_share_a_name():
    sources = (p for name in PACKAGES for p in (ROOT / name).rglob("*.py"))
    names = Counter(n for p in sources for n in re.findall(r"^class (\w+)", p.read_text(), re.M))
    assert [name for name, times in names.items() if times > 1] == []
