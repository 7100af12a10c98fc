"""The playground's texts: they belong to the program beside them, whatever the server does."""

from contextlib import closing

import boolang

from ...models import scripted_vm
from ..serving import letters_vm, serving, wait_until
from .browsing import OWN, Relay, expect, expect_texts, in_both, stalling_site, visiting


def test_a_first_visit_runs_an_example_and_every_example_runs(browser, site, vm):
    examples = site.call("/playground/setup")[1]["examples"]
    assert len(examples) == 13  # two more need named models
    assert examples[0]["title"] == "Habit"  # on a chat model
    with visiting(browser, site, "") as page:
        for index, example in enumerate(examples):
            if index:
                page.get_by_role("button", name=example["title"], exact=True).click()
            expect_texts(page, vm, boolang.compile(example["source"]))
            expect(page.locator("#problems li")).to_have_count(0)
        page.go_back()
        expect(page.locator("#source")).to_have_value(examples[-2]["source"])
        expect(page.locator("#steered")).to_be_empty()
        expect(page.locator("#record")).to_be_hidden()


def test_an_edit_marks_the_text_as_out_of_date_until_it_is_undone(page, vm):
    page.fill("#source", "a~b")
    page.click("#run")
    expect_texts(page, vm, boolang.compile("a~b"))
    page.fill("#source", "a~c")
    expect(page.locator(".outdated #steered")).to_be_visible()
    expect(page.locator("#record")).to_have_css("opacity", "0.5")
    page.fill("#source", "a~b")
    expect(page.locator(".outdated")).to_have_count(0)


def test_escape_an_edit_and_a_link_each_stop_the_model(browser):
    for interrupt in ("escape", "edit", "link"):
        with stalling_site() as site, visiting(browser, site, "#source=a~b") as page:
            expect(page.locator("#count")).to_have_text("2")
            page.click("#run")
            expect(page.locator("#steered .token")).to_have_count(3)
            if interrupt == "escape":
                page.keyboard.press("Escape")
                expect(page.locator("#status")).to_have_text("Stopped.")
            elif interrupt == "edit":
                page.fill("#source", "c")
                expect(page.locator(".outdated .note").last).to_have_text("Stopped before the end.")
            else:
                page.evaluate("location.hash = 'source=c'")
                expect(page.locator("#steered")).to_be_empty()
                expect(page.locator("#status")).to_be_empty()
            site.wait_for_requests(0)
            site.go()
            wait_until(lambda site=site: not site.backend.live)
            assert len(site.backend.calls) < OWN["max_tokens"]


def test_run_after_a_slider_lets_its_run_go_on(browser, vm):
    with stalling_site() as site, visiting(browser, site, "#source=a~b") as page:
        page.get_by_role("slider", name="~ b").fill("2")
        expect(page.locator("#steered .token")).to_have_count(3)
        page.click("#run")
        site.go()
        expect_texts(page, vm, boolang.compile(r"a~b\:2"))


@in_both
def test_a_stream_cut_midway_and_the_server_s_return(browser, vm):
    with (
        stalling_site() as site,
        closing(Relay(site)) as relay,
        visiting(browser, relay, "#source=a~b") as page,
    ):
        expect(page.locator("#count")).to_have_text("2")
        page.click("#run")
        expect(page.locator("#steered .token")).to_have_count(3)
        relay.cut()
        expect(page.locator("#away")).to_contain_text("The server is away")
        expect(page.locator("#compare .note").last).to_have_text("Cut off: the server went away.")
        expect(page.locator("#steered .token")).to_have_count(3)

        page.fill("#source", "a~b~c")
        page.click("#run")
        expect(page.locator("#stop")).to_be_enabled()
        expect(page.locator("#problems")).to_be_empty()
        expect(page.locator("#steered .token")).to_have_count(3)

        site.go()
        relay.site = site
        expect(page.locator("#away")).to_be_hidden()
        expect(page.locator("#count")).to_have_text("3")
        expect_texts(page, vm, boolang.compile("a~b~c"))


def test_the_news_of_a_shutdown_clears_when_the_server_is_back(browser, site):
    with (
        stalling_site(max_shutdown_seconds=0) as old,
        closing(Relay(old)) as relay,
        visiting(browser, relay, "#source=a~b") as page,
    ):
        expect(page.locator("#count")).to_have_text("2")
        page.click("#run")
        expect(page.locator("#steered .token")).to_have_count(3)
        relay.site = None
        old.server.stop()
        expect(page.locator("#away")).to_be_visible()
        relay.cut()
        relay.site = site
        expect(page.locator("#away")).to_be_hidden()
        expect(page.locator("#status")).to_be_empty()
        assert "shutting down" not in page.inner_text("body")


@in_both
def test_a_token_is_chosen_by_keyboard_or_by_click_and_shows_explain_s_sentence(page, vm):
    program = boolang.compile("{a|b}~c")
    page.locator("#source").focus()
    page.keyboard.type("{a|b}~c")
    page.keyboard.press("Control+Enter")
    expect_texts(page, vm, program)
    sentences = vm.explain(program, **OWN).sentences
    page.locator("#steered .token").nth(7).click()
    expect(page.locator("#record .sentence")).to_have_text(sentences[7])
    expect(page.locator("#record .alone td:first-child")).to_have_text(["0: a", "1: b", "2: c"])
    for key, index in (("ArrowLeft", 6), ("Home", 0), ("ArrowRight", 1), ("End", -1)):
        page.keyboard.press(key)
        expect(page.locator("#record .sentence")).to_have_text(sentences[index])


def test_a_token_of_a_mix_shows_each_variant_s_share(page):
    page.fill("#source", "{France|Spain|Italy|Japan}")
    page.click("#run")
    for name in ("France", "Spain", "Italy", "Japan"):
        expect(page.locator("#record .sentence")).to_contain_text(f"% from “{name}”")
        expect(page.locator("#record .steps")).to_contain_text(f"“{name}”, 25% of the mix, gave")


def test_the_strip_shows_one_seed_at_several_weights(page, vm):
    def texts(source, values):
        program = boolang.compile(source)
        return [vm.generate(program, {"w": value}, **OWN)[0].text for value in values]

    page.click("#show-strip")
    expect(page.locator("#strip-none")).to_be_visible()
    page.fill("#source", r"{a~b}{c&d\:\(v)}")
    page.click("#run")
    expect(page.locator(".strip .text")).to_have_text(texts(r"{a~b\:\(w)}{c&d}", [0, 0.5, 1, 2, 4]))
    page.fill("#strip-values", "0 3")
    page.select_option("#strip-weight", "v")
    expect(page.locator(".strip .text")).to_have_text(texts(r"{a~b}{c&d\:\(w)}", [0, 3]))
    page.get_by_role("button", name="Use 3").click()
    expect_texts(page, vm, boolang.compile(r"{a~b}{c&d\:3}"))
    (text,) = texts(r"{a~b}{c&d\:\(w)}", [3])
    notice = f"Using 3, whose text was cut off after “{text}”. Cut at max tokens."
    expect(page.locator("#status")).to_have_text(notice)


def test_a_mistyped_value_under_weights_is_named(page):
    page.fill("#source", "a~b")
    page.click("#show-strip")
    for typed in ("2x", "-1", "1.5.2"):
        page.fill("#strip-values", f"0, {typed} 3")
        page.keyboard.press("Enter")
        message = f'value 2 under Weights, "{typed}", is not a number of 0 or more'
        expect(page.locator("#problems")).to_contain_text(message)
        expect(page.locator("#status")).to_have_text("Mend the error first.")
        expect(page.locator("#strip-values")).to_have_attribute("aria-invalid", "true")


def writing(text):
    """A VM that answers any prompt that ends in $ with this text."""
    vm = scripted_vm(text)
    script = vm.backend.function
    vm.backend.function = lambda tokens: script(tokens[tokens.index(ord("$")) :])
    return vm


def test_reasoning_keeps_its_title_and_is_not_taken_for_an_answer(browser):
    backend = writing("<think>" + "a\n" * 40).backend
    backend.tokenizer.wrapped.chat_template = "<think>"
    with serving(boolang.VM(backend)) as site, visiting(browser, site, "#source=$") as page:
        expect(page.locator("#count")).to_have_text("1")
        page.click("#run")
        note = "Cut at max tokens. It was still reasoning, so there is no answer."
        expect(page.locator("#compare .note")).to_have_text([note] * 2)
        title = "pane => [pane.scrollTop > 0, getComputedStyle(pane, '::before').position]"
        assert page.locator(".reasoning").last.evaluate(title) == [True, "sticky"]


def test_prompts_and_output_stay_text_and_whole_characters(browser):
    text = "\n\n<img src=x onerror=alert(1)><b>&amp;蛇🐍"
    with serving(writing(text)) as site, visiting(browser, site) as page:
        expect(page.locator("#count")).to_have_text("1")
        page.fill("#source", "{<img src=x>~<i>}$")
        page.click("#run")
        expect(page.locator("#record")).to_contain_text("<img src=x>")
        for side in ("#plain", "#steered"):
            assert page.locator(side).text_content() == text
            expect(page.locator(f"{side} .newline")).to_have_count(2)
        page.locator(".token", has_text="🐍").click()
        expect(page.locator("#record .sentence code")).to_have_text(['"🐍"'] * 4)
        assert "\ufffd" not in page.content()
        page.fill("#source", "<img src=x>\\@user a")
        expect(page.locator("#problems")).to_contain_text("<img src=x>")
        expect(page.locator("main img, main i")).to_have_count(0)


def test_what_a_ban_took_back_is_struck_through_beside_the_ban(browser):
    source = '+++\nban = ["<i>"]\nbacktrack = true\nmax-tokens = 6\n+++\n{a~b}$'
    with serving(writing("a <i>")) as site, visiting(browser, site) as page:
        expect(page.locator("#count")).to_have_text("1")
        page.fill("#source", source)
        page.click("#run")
        for side in ("#plain", "#steered"):
            struck = page.locator(f"{side} del").first
            expect(struck).to_have_text("<i>")
            expect(struck).to_have_css("text-decoration-line", "line-through")
            assert struck.evaluate("e => getComputedStyle(e, '::after').content") == '"ban: <i>"'


def test_the_page_asks_for_the_api_key(browser):
    with serving(letters_vm(), api_key="sesame") as site, visiting(browser, site) as page:
        page.fill("#key", "other")
        page.keyboard.press("Enter")
        expect(page.locator("#login")).to_contain_text("refused")
        page.fill("#key", "sesame")
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_have_text("toy")
        assert "sesame" not in page.url
