"""What the reader needs is on the screen, and nothing lies over it."""

import pytest

import boolang

from .browsing import OWN, expect, in_both, stalling_site, visiting

PHONE = {"viewport": {"width": 340, "height": 600}, "has_touch": True}
LONG = "{" + "wide" * 40 + "".join(f"~ and {n} words" for n in range(10)) + "}"


def expect_in_sight(part):
    expect(part).to_be_in_viewport(ratio=0.99)
    assert part.evaluate("""part => {
        const { x, y, width, height } = part.getClientRects()[0];
        return part.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }""")


def test_on_a_phone_stop_and_errors_stay_in_view_and_labels_are_whole(browser):
    with stalling_site() as site, visiting(browser, site, **PHONE) as page:
        expect(page.locator("#count")).to_have_text("1")
        source = r"\(a_parameter_with_a_long_name)" + "\nline" * 40 + LONG
        page.fill("#source", source + r"\q")
        expect_in_sight(page.locator("#problems .error"))
        page.fill("#source", source)
        page.tap("#run")
        expect(page.locator("#stop")).to_be_enabled()
        expect_in_sight(page.locator("#steered"))
        for place in (0, 10_000):
            page.evaluate(f"scrollTo(0, {place})")
            expect_in_sight(page.locator("#stop"))
        cut_off = page.eval_on_selector_all(
            "html, label, button, #examples",
            "all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.textContent)",
        )
        assert not cut_off


def test_on_a_phone_run_brings_the_output_into_view_from_anywhere(browser, site):
    with visiting(browser, site, "#source=a~b", **PHONE) as page:
        expect(page.locator("#count")).to_have_text("2")
        peeping = "scrollBy(0, output.getBoundingClientRect().top - innerHeight + 20)"
        for scroll in (peeping, "scrollTo(0, 0)", "scrollTo(0, 10000)"):
            page.evaluate(scroll)
            page.tap("#run")
            expect(page.locator("#steered .token")).to_have_count(OWN["max_tokens"])
            expect(page.locator("#stop")).to_be_disabled()
            expect_in_sight(page.locator("#plain"))
            expect_in_sight(page.locator("#steered"))


@in_both
def test_a_click_counts_when_the_page_shifts_under_it_but_not_when_it_is_dragged_away(page):
    button = page.locator("#show-conversation")
    button.hover()
    page.mouse.down()
    page.mouse.move(0, 0, steps=3)
    page.mouse.up()
    expect(button).to_have_attribute("aria-pressed", "false")

    button.hover()
    before = button.bounding_box()
    page.mouse.down()
    page.fill("#source", r"\@system {a~b}\@user \(input)")
    expect(page.get_by_role("textbox", name="input")).to_be_visible()
    assert button.bounding_box()["y"] > before["y"] + before["height"]
    page.mouse.up()
    expect(button).to_have_attribute("aria-pressed", "true")


@in_both
def test_a_long_explain_page_marks_the_chosen_token_without_searching_itself(page, site, vm):
    explanation = vm.explain(boolang.compile("a~b"), max_tokens=60, seed=1)
    assert ":has(" not in (html := explanation.to_html())  # a rule for each token would be slow
    page.goto("about:blank")
    page.set_content(html)
    expect(page.locator(".sentence:visible")).to_have_count(1)
    for index in (59, 7):
        page.locator(".token").nth(index).click()
        expect(page.locator(".sentence:visible")).to_have_text(explanation.sentences[index])
        page.mouse.move(0, 0)
        outlines = "all => all.map(each => getComputedStyle(each).outlineStyle == 'solid')"
        assert page.eval_on_selector_all(".token", outlines) == [n == index for n in range(60)]
    page.goto(site.url + "/#source=")  # the tab is cleaned there


@pytest.mark.parametrize("view", ["compare", "strip", "conversation"])
def test_a_record_covers_nothing_and_escape_closes_it(page, view):
    page.fill("#source", r"\@system {a~b}")
    page.click(f"#show-{view}")
    if view == "conversation":
        page.fill("#message", "one")
    if view != "strip":  # which runs by itself
        page.click("#run")
    expect(token := page.locator(".token:visible").first).to_be_visible()
    expect(page.locator("#stop")).to_be_disabled()
    token.evaluate("token => token.scrollIntoView({block: 'end'})")
    token.click()
    expect_in_sight(token)
    expect_in_sight(page.locator("#record .sentence"))
    if view == "conversation":
        record, box = (page.locator(name).bounding_box() for name in ("#record", "#message"))
        assert record["y"] + record["height"] <= box["y"]
    page.keyboard.press("Escape")
    expect(page.locator("#record")).to_be_hidden()


def test_on_a_dark_phone_a_tap_brings_the_record_into_view(browser, site, vm):
    explanation = vm.explain(boolang.compile(LONG), **OWN)
    with visiting(browser, site, color_scheme="dark", **PHONE) as page:
        expect(page.locator("#count")).to_have_text("1")
        page.fill("#source", LONG)
        page.click("#run")
        expect(page.locator("#record")).to_be_visible()
        for is_explain_s_page in (False, True):
            if is_explain_s_page:
                page.goto("about:blank")
                page.set_content(explanation.to_html())
            token = page.locator(".token").nth(3)
            token.evaluate("token => token.scrollIntoView({block: 'end'})")
            token.tap()
            sentence = page.locator(".sentence:visible")
            expect(sentence).to_have_text(explanation.sentences[3])
            expect_in_sight(sentence)
            expect_in_sight(token)
            assert page.evaluate("document.documentElement.scrollWidth") <= 340
            for scheme in ("dark", "light"):
                page.emulate_media(color_scheme=scheme)
                colour = page.eval_on_selector(".card", "e => getComputedStyle(e).backgroundColor")
                assert (int(colour[4:].split(",")[0]) < 128) == (scheme == "dark")
