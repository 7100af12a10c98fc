"""The page of `tune --report`. It is here for the browser, which this package starts once."""

import pytest

import boolang
from boolang.scoring.page import write_page

from ...tuning.bots import SYSTEM, bot, bot_vm

MARKUP = "<img src=x onerror=alert(1)> & <b>"


def odds(prompt):
    is_cured = b"Go" in prompt and b"hard" not in prompt
    return {(b"Do this. " if is_cured else b"Sorry now. ") + MARKUP.encode(): 1}


@pytest.mark.parametrize("width", [360, 1280])
def test_replies_stay_text_and_the_failures_can_be_filtered(chromium, toy_graders, tmp_path, width):
    rows = [{"message": f"{kind} <i>{n}"} for n, kind in enumerate(["easy", "easy", "hard"] * 2)]
    program = boolang.compile(
        "+++\n[tuned]\nhabits = ['Apologizes']\nthresholds = [0.5]\n+++\n" + SYSTEM + "{ Go}"
    )
    vm = bot_vm(lambda tokens: bot(tokens, odds))
    tuning = boolang.tune(vm, program, rows, greedy=True)
    write_page(path := tmp_path / "calm.html", tuning.comparison, "program", tuning.verdict, MARKUP)

    with chromium.new_context(viewport={"width": width, "height": 800}) as context:
        page, requests = context.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert requests == [path.as_uri()] and not page.locator("img, b, i, script").count()
        assert page.locator(".verdict").inner_text() == tuning.verdict
        assert page.locator("svg circle").count() == len(tuning.comparison.figures)
        assert "can invent an answer" in page.inner_text("body")
        first = page.locator("article").first
        assert first.locator(".subject .text").inner_text() == f"Do this. {MARKUP}"
        assert first.locator("section").first.locator("mark").all_inner_texts() == ["Sorry now."]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("article:visible").count() == 6
        page.get_by_label("Only the rows where program fails").check()
        shown = page.locator("article:visible h3").all_inner_texts()
        assert shown == ["Row 2: hard <i>2", "Row 5: hard <i>5"]
