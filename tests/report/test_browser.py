import shutil

import pytest

from learner.report.page import write_report
from tests.report.stored import (
    completion,
    evaluation,
    group,
    healthy,
    picture,
    write_lines,
    write_run,
)

pytestmark = pytest.mark.browser

MARKUP = "<b>b</b><a href='#x'>a</a><img src=x onerror='window.ran=1'>&amp;%{y}"
HOSTILE = f"</script><!--<script>window.ran=1</script>{MARKUP} $data \u2028"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "These tests need Chromium on PATH: apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report offline, every chart drawn. A console error or a request fails the test."""
    page, problems = browser.new_page(offline=True), []
    output = tmp_path / "report.html"
    page.on("console", lambda m: m.type in ("error", "warning") and problems.append(m.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda r: r.url != output.as_uri() and problems.append(r.url))

    def show(*runs, width=1366):
        write_report(runs, output)
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(output.as_uri())
        for plot in page.locator(".plot").all():
            plot.scroll_into_view_if_needed()
            plot.locator(".scatterlayer .trace").first.wait_for(state="attached")
        return page

    yield show
    page.close()
    assert problems == []


def test_rows_never_and_always_solved_are_listed_as_text(show, tmp_path):
    run = write_run(tmp_path / "run", [healthy(1) | {"prompts/chosen_ratio": 0.5}])
    row = {"part": "", "row": "line 7", "prompt": HOSTILE, "columns": {MARKUP: "41"}, "tries": 24}
    lists = {"never": {"count": 3, "rows": [row]}, "always": {"count": 0, "rows": []}}
    write_lines(run / "cohort-rows.json", [{"iteration": 1, "tried": 9} | lists])
    page = show(run)
    page.locator("#rows .never summary").click()
    text = page.locator("#rows").inner_text()
    assert "3 of 9 rows tried by iteration 1: never solved" in text and "0 of 9 rows" in text
    assert "line 7" in text and "41" in text and MARKUP in text
    assert page.evaluate("window.ran") is None
    assert "on chosen rows" in page.locator("#runs").inner_text()
    assert "over the chosen rows" in page.locator("#curves").inner_text()


def test_a_run_shows_curves_time_diagnoses_and_rollouts(show, tmp_path):
    run = tmp_path / "run"
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
    turns = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "name": "add", "content": [picture(run), {"type": "text", "text": "4"}]},
        {"role": "assistant", "content": "A Needle (here)."},
    ]
    episode = group(completions=[completion(reward=None, cut=True), completion(messages=turns)])
    lines = [healthy(i) | {"completions/clipped_ratio": 0.9} for i in range(1, 31)]
    page = show(write_run(run, lines, {"000001": [episode], "000030-evaluation": [group()]}))

    titles = " ".join(page.locator("#curves h3").all_inner_texts())
    for title in ("Reward: format", "pass@k", "length", "Entropy", "KL", "Sampler ratio"):
        assert title in titles
    assert "max_completion_length" in page.inner_text("#diagnoses")
    assert "sampling 60%" in page.inner_text("#time")
    assert "Evaluation 30" in page.inner_text(".prompt")

    page.fill("#search", "needle (")
    assert (page.inner_text("#position"), page.inner_text("mark")) == ("1 of 1", "Needle (")
    best, worst = page.locator(".completion").all()
    assert best.bounding_box()["y"] == worst.bounding_box()["y"]
    for text in ("Reward 1", "advantage +0.5", "2 turns", 'add({"a":2})'):
        assert text in best.inner_text()
    assert "cut off" in worst.inner_text()
    assert best.locator("img").evaluate("i => i.decode().then(() => i.naturalWidth)") == 96
    page.fill("#search", "absent")
    assert page.inner_text("#group") == "No group matches."
    page.fill("#search", "")
    page.click("#next")
    assert "Iteration 1" in page.inner_text(".prompt")


def test_markup_stays_text_and_fits_a_phone(show, tmp_path):
    name = "<b>run<img src=x onerror='window.ran=1'>"
    keys = (f"rewards/{MARKUP}/mean", f"evaluation/{MARKUP}/reward", f"timing/{MARKUP}")
    lines = [{"training_iteration": i} | dict.fromkeys(keys, 1.0) for i in (1, 2, 3)]
    groups = [group(HOSTILE, [completion(HOSTILE + "x" * 300, extras={MARKUP: MARKUP})])]
    write_run(tmp_path / "sweep" / name, lines, {"000001": groups}, system_prompt=MARKUP)
    write_run(tmp_path / "sweep" / "plain" / "run", lr=0.5)
    page = show(tmp_path / "sweep", width=375)

    assert page.text_content(".prompt .text") == HOSTILE
    assert page.locator(".differing th").all_inner_texts() == ["Run", "system_prompt", "lr"]
    assert MARKUP in page.inner_text(".differing")
    assert page.locator("#curves h3").first.inner_text() == f"Reward: {MARKUP}"
    page.locator(".plot").last.evaluate(
        "plot => Plotly.Fx.hover(plot, [{curveNumber: 2, pointNumber: 1}])"
    )
    assert page.text_content(".hovertext .name").startswith(f"{name} · <b>b</b>")
    assert page.locator("main :is(b, a, img, script)").count() == 0
    assert page.evaluate("[window.ran, document.documentElement.scrollWidth]") == [None, 375]
    page.locator("#runs input").first.uncheck()
    assert page.locator(".plot").count() == 0


def test_a_run_with_no_iteration_says_so(show, tmp_path):
    text = show(write_run(tmp_path / "run")).inner_text("main")
    assert "Nothing to draw yet" in text and "No rollouts yet" in text


def test_an_agents_calls_and_a_mixtures_parts_are_told_apart(show, tmp_path):
    def said(*texts):
        return [{"role": ("assistant", "user")[n % 2], "content": t} for n, t in enumerate(texts)]

    links = [(0, None, 1), (2, 1, 3), (4, 1, 5), (6, None, 7)]
    tokens = {"prompt_tokens": 9, "completion_tokens": 2}
    calls = [dict(zip(("start", "follows", "reply"), link, strict=True)) | tokens for link in links]
    episode = completion(messages=said("A", "Sure?", "B", "Why?", "C", "Sum up", "D"), calls=calls)
    other = episode | {"prompt": [{"role": "user", "content": "Its own prompt"}]}
    groups = [group(completions=[episode, other]) | {"part": "solve"}, group() | {"part": MARKUP}]
    lines = [healthy(i) | {"mixture/solve/reward": i, "env/won": 0.5} for i in range(1, 4)]
    page = show(write_run(tmp_path / "run", lines, {"000001": groups}))

    assert {"Reward by part", "Env: won"} < set(page.locator("#curves h3").all_inner_texts())
    page.select_option("#part", "solve")
    assert page.inner_text("#position") == "1 of 1"
    first, second = (
        " ".join(t.split()) for t in page.locator(".completion .scroll").all_inner_texts()
    )
    assert first.startswith("Call 1 · 9 tokens in, 2 out assistant A Call 2 · 9 tokens in")
    assert "B Call 3 · branches from the reply to call 1 · 9 tokens in, 2 out user Why?" in first
    assert "C Call 4 · starts a new conversation" in first
    assert second == first.replace("assistant A", "user Its own prompt assistant A")


def test_before_and_after_and_a_judges_reasoning_are_shown_as_text(show, tmp_path):
    last = evaluation(*[1] * 9, 0, set=HOSTILE)
    reasoning = {"judge_reasoning": f"It is right. {HOSTILE}"}
    last[0]["completions"] = [completion(HOSTILE, extras=reasoning)]
    files = {"000000-evaluation": evaluation(*[0] * 9, 1, set=HOSTILE), "000002-evaluation": last}
    page = show(write_run(tmp_path / "run", [healthy(1), healthy(2)], files))
    assert "+0.8 ± 0.452, better" in page.inner_text("#comparisons")
    assert page.inner_text("details.lost summary").endswith("1 prompt lost")
    assert HOSTILE in page.text_content("details.won")
    page.click("#group summary")
    assert "It is right." in page.inner_text("#group")
    assert page.evaluate("window.ran") is None


def test_a_warm_up_and_what_follows_are_shown_apart(show, tmp_path):
    warm_up = [
        {"training_iteration": n, "demonstrations/loss": 3 / n, "demonstrations/tokens": 50}
        for n in range(1, 5)
    ]
    run = write_run(tmp_path / "run")
    later = [healthy(n) | {"completions/tokens": 9} for n in range(5, 9)]
    write_lines(run / "metrics.jsonl", warm_up + later)
    for iteration, reward in ((0, 0.0), (4, 0.5), (8, 1.0)):
        groups = evaluation(*[reward] * 3)
        write_lines(run / "rollouts" / f"{iteration:06}-evaluation.jsonl", groups)
    page = show(run)
    compared, curves = (page.inner_text(section) for section in ("#comparisons", "#curves"))
    assert "warm-up, 3 prompts\t0 → 4" in compared and "GRPO, 3 prompts\t4 → 8" in compared
    assert "Loss on demonstrations" in curves and "ends after iteration 4" in curves


def test_a_later_run_is_compared_with_the_first(show, tmp_path):
    runs = (
        write_run(tmp_path / name, [healthy(1)], {"000001-evaluation": evaluation(*rewards)})
        for name, rewards in (("a", [0] * 9 + [1]), ("b", [1] * 9 + [0]))
    )
    text = show(*runs).inner_text("#comparisons")
    assert "a → b, 10 prompts" in text
    assert "+0.8 ± 0.452, better" in text
