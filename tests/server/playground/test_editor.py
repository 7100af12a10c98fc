"""The playground's editor and fields: what is shown is what is used."""

import json
import random
from itertools import groupby

import pytest

import boolang
from boolang.common.errors import Source
from boolang.common.terms import DIALECTS
from boolang.lexer import tokenize
from boolang.syntax.header_text import read_header

from .browsing import expect, expect_texts, in_both, visiting


def test_typing_updates_the_colours_the_variants_and_the_listing(page):
    page.locator("#source").press_sequentially(r"a {b|c~d} \| e")
    expect(page.locator("#highlights .operator")).to_have_text(["|", "~"])
    expect(page.locator("#variants li")).to_have_text(["a b | e", "a c | e", "a d | e"])
    expect(page.locator("#variants b")).to_have_text(["b", "c", "d"])
    listing = boolang.compile(r"a {b|c~d} \| e").disassemble()
    assert page.locator("#listing").text_content() == listing


@in_both
def test_problems_are_marked_in_place_and_can_be_jumped_to(page):
    source = "🐍🐍 " + "a long line " * 30 + "\n" * 60 + "two \\q three\n"
    page.fill("#source", source)
    expect(page.locator("#highlights .error")).to_have_text("\\q")
    expect(page.locator("#highlights > div")).to_have_count(62)
    expect(page.locator("#highlights > div").nth(60)).to_have_class("has-error")
    assert page.eval_on_selector("#source", "area => area.scrollHeight - area.clientHeight") <= 1
    page.click("#run")
    expect(page.locator("#status")).to_have_text("Mend the error first.")

    page.eval_on_selector(".editor", "editor => editor.scrollTo(0, 0)")
    page.get_by_role("button", name="Error at 61:5").click()
    expect(page.locator("#highlights .error")).to_be_in_viewport()
    page.keyboard.type("x")
    expect(page.locator("#source")).to_have_value(source.replace("\\q", "x"))
    expect(page.locator("#status")).to_be_empty()

    page.fill("#source", "+++\nseed = 1\ntop-k = five\n+++\na")
    expect(page.locator("#problems")).to_contain_text("Error at 3:9: the header is not valid TOML")
    expect(page.locator("#highlights > div").nth(2)).to_have_class("has-error")

    page.fill("#source", "salt & pepper")
    expect(page.locator("#highlights .warning")).to_have_text("&")
    expect(page.locator("#highlights .error")).to_have_count(0)


PIECES = [*"{}|&~^/ \na1.é🐍", *(f"\\{char}" for char in "{}|&~^/\\\n#"), "+++\n", "e3", "_"]
PIECES += [r"\(x)", r"\(é_٣)", r"\(²)", r"\:1", r"\:.5", r"\:\(w)", r"\@user", r"\@system "]
PIECES += [r"\^2", r"\^\(p)", r"\:auto", r"\[last 8]", r"\[last \(n)]", r"\[judge a {b|c}]"]
KINDS = {"OPEN": "brace", "CLOSE": "brace", "OR": "operator", "AND": "operator", "NOT": "operator"}


def lexed(text, dialect):
    """Each token's kind and text by the real lexer, after the header's."""
    source = Source(text, "")
    _, start = read_header(source)
    tokens = [
        [KINDS.get(token.type, token.type.lower()), text[token.span.start : token.span.end]]
        for token in tokenize(source, start, dialect, 4096)
    ]
    joined = [
        [[kind, "".join(part for _, part in run)]] if kind == "text" else list(run)
        for kind, run in groupby(tokens, lambda token: token[0])
    ]
    return [["header", text[:start]]] * bool(start) + sum(joined, [])


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_colours_follow_the_real_lexer(page, dialect):
    draw, cases = random.Random(0), {}
    while len(cases) < 2000:
        header = draw.choice(["", "", "+++\n+++\n", "\n +++ \nstop = '{|'\n +++\n"])
        text = header + "".join(draw.choices(PIECES, k=draw.randrange(12)))
        try:
            cases[text] = lexed(text, dialect)
        except boolang.BoolangError:
            continue
    script = """async ([texts, operators]) => {
        const { tokens } = await import("./static/tokens.js");
        return JSON.stringify(texts.map((text) => {
            const found = [];
            let at = 0;
            const addText = (more) => {
                if (found.at(-1)?.[0] === "text") found.at(-1)[1] += more;
                else if (more) found.push(["text", more]);
            };
            for (const { kind, start, end } of tokens(text, operators)) {
                addText(text.slice(at, kind === "escape" ? end : start));
                if (!/escape|comment/.test(kind)) found.push([kind, text.slice(start, end)]);
                at = end;
            }
            addText(text.slice(at));
            return found;
        }));
    }"""
    found = json.loads(page.evaluate(script, [list(cases), "".join(DIALECTS[dialect])]))
    assert dict(zip(cases, found, strict=True)) == cases


def number(page, name):
    return page.get_by_role("spinbutton", name=name, exact=True)


def test_fields_and_sliders_reach_the_model(page, vm):
    source = r"\(who) {a~b\:\(w)}"
    page.fill("#source", source)
    page.get_by_role("textbox", name="who").fill("{x}")
    expect(page.locator("#variants li")).to_have_text(["{x} a", "{x} b"])
    page.get_by_role("slider", name="w", exact=True).fill("3")
    page.get_by_role("slider", name="Temperature").fill("0.72")
    expect(number(page, "Temperature")).to_have_value("0.72")
    expect_texts(page, vm, boolang.compile(source), {"who": "{x}", "w": 3}, temperature=0.72)
    number(page, "Temperature").fill("1.234")
    expect(page.locator(".field :invalid")).to_have_count(0)

    seed = 2**63 + 1  # a browser's numbers cannot hold it
    page.get_by_label("Seed").clear()
    page.get_by_label("Seed").press_sequentially(str(seed))
    page.click("#run")
    params = {"who": "{x}", "w": 3}
    expect_texts(page, vm, boolang.compile(source), params, temperature=1.234, seed=seed)


def test_an_edit_to_the_header_wins_even_with_the_default_value(page, vm):
    number(page, "Temperature").fill("1.5")
    page.fill("#source", source := "+++\ntemperature = 0.7\n+++\na~b")
    expect(number(page, "Temperature")).to_have_value("0.7")
    page.click("#run")
    expect_texts(page, vm, boolang.compile(source))

    number(page, "Temperature").fill("9")
    expect(page.get_by_role("slider", name="Temperature")).to_have_value("9")
    page.get_by_role("button", name="Use the header's 0.7").click()
    expect(number(page, "Temperature")).to_have_value("0.7")


def test_a_value_that_cannot_be_used_is_refused_and_not_replaced(page, vm):
    page.fill("#source", source := r"{a~b\:2}{c&d\:\(w)}")
    for name, bad, good, message in [
        ("Temperature", "-1", "0.7", "temperature must be a number, 0 or more"),
        ("Top-k", "", "50", "top-k must be a whole number"),
        ("w", "-2", "1", "the parameter w is a weight"),
        ("~ b", "-1", "2", "a weight must be a number, 0 or more"),
    ]:
        number(page, name).fill(bad)
        page.click("#run")
        expect(page.locator("#status")).to_have_text("Mend the error first.")
        expect(page.locator("#problems")).to_contain_text(message)
        expect(number(page, name)).to_have_value(bad)
        number(page, name).fill(good)
    expect(page.locator("#source")).to_have_value(source)
    expect(page.locator("#steered")).to_be_empty()

    number(page, "Max tokens").fill("0")
    page.click("#run")
    expect(page.locator("#compare .note")).to_have_text(["Cut at max tokens."] * 2)
    expect(page.get_by_role("slider", name="Max tokens")).to_have_value("0")


def test_a_reload_with_an_error_keeps_the_fields(page):
    page.fill("#source", '+++\ntop-k = 5\n[params]\nwho = "Ann"\n+++\n\\(who) {a~b\\:\\(w)')
    number(page, "Temperature").fill("1.5")
    page.wait_for_url("**temperature=1.5")
    page.reload()
    expect(page.locator("#problems")).to_contain_text("never closed")
    expect(page.get_by_role("textbox", name="who")).to_have_value("Ann")
    for name, value in {"w": "1", "Temperature": "1.5", "Top-k": "5", "Seed": "1"}.items():
        expect(number(page, name)).to_have_value(value)


def test_a_weight_has_a_slider_that_rewrites_it(page, vm):
    for source, name, rewritten in [
        (r"{a~mammal\:2}.", "~ mammal", r"{a~mammal\:2.1}."),
        (r"{a~b\^0.5}.", "~ b ^", r"{a~b\^0.52}."),
        ("a~{b|c}\n\\# unweighted\n", "~ {b|c}", "a~{b|c}\\:1.1\n\\# unweighted\n"),
    ]:
        page.fill("#source", source)
        page.get_by_role("slider", name=name).focus()
        page.keyboard.press("ArrowRight")
        page.keyboard.press("ArrowRight")
        expect(page.locator("#source")).to_have_value(rewritten)
    expect_texts(page, vm, boolang.compile(r"a~{b|c}\:1.1"))


@in_both
def test_undo_takes_back_typing_a_drag_and_an_example(page):
    page.locator("#source").press_sequentially("a ~b")
    slider = page.get_by_role("slider", name="~ b")
    box = slider.bounding_box()
    slider.hover()
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"], box["y"] + box["height"] / 2, steps=3)
    page.mouse.up()
    expect(page.locator("#source")).to_have_value(r"a ~b\:5")
    page.get_by_role("button", name="Or", exact=True).click()
    for source in (r"a ~b\:5", "a ~b", "a"):
        page.keyboard.press("Control+z")
        expect(page.locator("#source")).to_have_value(source)
    page.locator("#source").press("Control+Shift+Z")
    expect(page.locator("#variants li")).to_have_text(["a", "b"])


@in_both
def test_undo_takes_back_a_field_and_brings_back_all_that_an_example_replaced(page, vm):
    page.fill("#source", source := r"\(who) {a~b\:\(w)}")
    page.get_by_role("textbox", name="who").fill("Ann")
    for name, usual in (("w", "1"), ("Temperature", "0.7")):
        page.get_by_role("slider", name=name, exact=True).press("End")
        page.keyboard.press("Control+z")
        expect(number(page, name)).to_have_value(usual)
        expect(page.locator("#source")).to_have_value(source)
    page.keyboard.press("Control+Shift+Z")
    page.click("#run")
    expect_texts(page, vm, boolang.compile(source), {"who": "Ann", "w": 1}, temperature=2)

    page.get_by_role("button", name="Or", exact=True).dblclick()
    expect(number(page, "Temperature")).to_have_value("0.7")
    page.keyboard.press("Control+z")
    expect(page.get_by_role("textbox", name="who")).to_have_value("Ann")
    expect(number(page, "Temperature")).to_have_value("2")
    expect_texts(page, vm, boolang.compile(source), {"who": "Ann", "w": 1}, temperature=2)


def test_a_link_holds_only_what_is_on_the_screen(page):
    page.fill("#source", source := r"\(secret) \(input) {a~b\:\(w)}")
    for name in ("secret", "input"):
        page.get_by_role("textbox", name=name).fill(f"my-{name}")
    number(page, "w").fill("3")
    page.fill("#source", source.replace(r"\(secret)", "\\# \\(secret)\n"))
    page.click("#show-conversation")
    page.click("#share")
    page.wait_for_url("**view=conversation")
    assert "my-" not in page.url and "param.w=3" in page.url
    with page.expect_download() as download:
        page.click("#download")
    assert "my-" not in download.value.path().read_text()
    page.fill("#source", source)
    expect(page.get_by_role("textbox", name="secret")).to_have_value("my-secret")


def test_a_link_and_a_download_carry_the_program_and_its_settings(
    browser, site, page, vm, tmp_path
):
    source = "+++\ntop-k = 5\nlogit-bias = {97 = 2}\n+++\n\\(nö) 🐍 #% {a~b\\:\\(w)}"
    params = {"nö": 'say "&"\n\\', "w": 1}
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.fill("#source", source)
    page.get_by_role("textbox", name="nö").fill(params["nö"])
    page.get_by_label("Seed").fill("77")
    page.get_by_role("slider", name="Top-p").fill("0.5")
    page.click("#share")
    link = page.evaluate("navigator.clipboard.readText()")

    with visiting(browser, site, link.removeprefix(f"{site.url}/")) as other:
        expect(other.get_by_role("textbox", name="nö")).to_have_value(params["nö"])
        expect(other.locator("#steered")).to_be_empty()
        other.click("#run")
        expect_texts(other, vm, boolang.compile(source), params, seed=77, top_p=0.5)
        with other.expect_download() as download:
            other.click("#download")
        download.value.save_as(file := tmp_path / download.value.suggested_filename)
        assert file.suffix == ".bool" and boolang.load(file).header.model == "toy"
        assert vm.generate(boolang.load(file))[0].text == other.locator("#steered").text_content()
