"""A conversation in the playground: what is shown is what is sent and saved, and none is lost."""

import json
from contextlib import closing

import pytest

import boolang

from .browsing import OWN, Relay, expect, in_both, stalling_site, visiting

SOURCE = r"\@system {a~b}\@user \(input)!"
PROGRAM = boolang.compile(SOURCE)


def begin(page):
    expect(page.locator("#count")).not_to_be_empty()
    page.fill("#source", SOURCE)
    page.click("#show-conversation")
    page.locator("#message").focus()


@pytest.fixture
def chat(page):
    begin(page)
    return page


def expect_reply(page, vm, messages, text, retries=0):
    """The messages with one more turn, once the page shows that as its last."""
    messages = [*messages, {"role": "user", "content": text}]
    options = OWN | {"seed": 1 + len(messages) // 2 + 1000 * retries}
    plain, steered = (
        vm.generate(each, messages=messages, **options)[0].text
        for each in (PROGRAM.first_variant(), PROGRAM)
    )
    expect(page.locator("#turns > li").last.locator(".text")).to_have_text([plain, steered])
    expect(page.locator("#stop")).to_be_disabled()
    return [*messages, {"role": "assistant", "content": steered}]


def send(page, vm, messages, text):
    page.fill("#message", text)
    page.keyboard.press("Enter")
    return expect_reply(page, vm, messages, text)


def saved(page):
    with page.expect_download() as download:
        page.click("#save")
    return json.loads(download.value.path().read_text())


def test_turns_can_be_retried_edited_and_taken_back(chat, vm):
    first = send(chat, vm, [], "{one|1}")
    both = send(chat, vm, first, r"\(two)")
    expect(chat.locator("#message")).to_be_in_viewport(ratio=1)
    assert saved(chat) == both
    note = "Cut at max tokens. The conversation keeps it as far as it got."
    expect(chat.locator("#turns .note").last).to_have_text(note)

    chat.get_by_role("button", name="Retry").click()
    assert expect_reply(chat, vm, first, r"\(two)", retries=1) != both

    chat.fill("#message", "three")
    chat.get_by_role("button", name="Take back").click()
    expect(chat.locator("#message")).to_have_value("\\(two)\n\nthree")
    send(chat, vm, first, "four")

    chat.get_by_role("button", name="Edit").first.click()
    chat.keyboard.type("x")
    chat.get_by_role("button", name="Cancel").click()
    expect(chat.locator(".question")).to_have_text(["{one|1}", "four"])
    chat.get_by_role("button", name="Edit").first.click()
    chat.keyboard.type("y\n")
    edited = expect_reply(chat, vm, [], "{one|1}y")
    assert saved(chat) == edited

    chat.click("#restart")
    expect(chat.locator("#turns > li")).to_have_count(0)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def test_whatever_removes_turns_can_be_undone(chat, vm):
    def expect_undone(step):
        press(chat, f"Undo {step}")
        expect(chat.locator(".question")).to_have_text(["one", "two"])
        expect_reply(chat, vm, first, "two")

    first = send(chat, vm, [], "one")
    both = send(chat, vm, first, "two")

    press(chat, "New conversation")
    expect(chat.locator("#turns > li")).to_have_count(0)
    chat.fill("#message", "typed since")
    expect_undone("new conversation")
    expect(chat.locator("#message")).to_have_value("typed since")
    press(chat, "Redo new conversation")
    expect(chat.locator("#turns > li")).to_have_count(0)
    expect_undone("new conversation")

    press(chat, "Take back")
    expect(chat.locator("#message")).to_have_value("two\n\ntyped since")
    expect_undone("take back")
    expect(chat.locator("#message")).to_have_value("typed since")

    press(chat, "Retry")
    expect_reply(chat, vm, first, "two", retries=1)
    expect_undone("retry")

    press(chat, "Edit")
    chat.locator(".editing textarea").fill("too long " * 1000)
    chat.keyboard.press("Enter")
    expect(chat.locator("#status")).to_contain_text("too long")
    expect_undone("edit")
    assert saved(chat) == both


def test_a_double_click_takes_back_one_turn(chat, vm):
    send(chat, vm, send(chat, vm, [], "one"), "two")
    take_back = chat.get_by_role("button", name="Take back", exact=True)
    take_back.dblclick()
    expect(chat.locator(".question")).to_have_text(["one"])
    # Where the page scrolls as it shrinks, the second click lands on the turn before.
    take_back.dispatch_event("click", {"detail": 2})
    expect(chat.locator(".question")).to_have_text(["one"])
    press(chat, "Undo take back")
    expect(chat.locator(".question")).to_have_text(["one", "two"])


def test_a_message_waits_for_the_server_and_a_reply_stays_until_the_next_starts(browser, site, vm):
    with closing(Relay(site)) as relay, visiting(browser, relay) as page:
        begin(page)
        relay.cut()
        page.keyboard.type("one\n")
        expect(page.locator("#away")).to_be_visible()
        relay.site = site
        expect_reply(page, vm, [], "one")

        page.route("**/run", lambda route: route.abort())  # it goes away after the check
        press(page, "Retry")
        expect(page.locator("#away")).to_be_visible()
        expect_reply(page, vm, [], "one")
        page.unroute("**/run")

        relay.cut()
        press(page, "Retry")
        page.click("#stop")
        expect_reply(page, vm, [], "one")
        press(page, "Retry")
        relay.site = site
        expect_reply(page, vm, [], "one", retries=1)


def test_a_setting_that_changes_just_after_send_is_used(chat, vm):
    expect(chat.locator("#variants")).to_contain_text("…")
    checks = []
    chat.route("**/check", lambda route: checks.append(route))  # a slow server
    chat.keyboard.type("one\n")
    chat.get_by_label("Seed").fill("1001")
    chat.unroute("**/check")
    expect_reply(chat, vm, [], "one", retries=1)  # whose seed that is


def test_a_message_with_no_reply_is_sent_and_saved_and_typing_goes_to_the_next(browser, vm):
    with stalling_site() as site, visiting(browser, site) as page:
        begin(page)
        checks = []
        page.route("**/check", lambda route: checks.append(route))  # a slow server
        page.keyboard.type("one\ntwo")
        expect(page.locator(".question")).to_have_text(["one"])
        expect(page.locator("#message")).to_have_value("two")
        page.unroute("**/check")
        expect(page.locator("#turns .text")).to_have_count(2)
        page.click("#stop")
        expect(page.locator("#turns .note").last).to_have_text("Stopped before the end.")

        page.locator("#message").press("Enter")
        expect(page.locator("#turns .text")).to_have_count(4)
        page.get_by_role("slider", name="~ b").fill("3")  # and that does not stop the reply
        site.go()
        messages = expect_reply(page, vm, [], "one\n\ntwo")
        expect(page.locator(".question")).to_have_text(["one", "two"])
        assert saved(page) == messages


@in_both
def test_a_slider_an_example_and_a_reload_leave_the_conversation_as_it_is(chat, vm):
    first = send(chat, vm, [], "one")
    runs = []
    chat.on("request", note := lambda sent: sent.url.endswith("/run") and runs.append(sent))
    chat.get_by_role("slider", name="~ b").fill("3")
    chat.click("#reseed")
    chat.get_by_role("button", name="Habit").click()
    expect(chat.locator("#variants")).to_contain_text("Sorry")
    chat.remove_listener("request", note)
    assert not runs
    expect(chat.locator("#turns .outdated")).to_have_count(1)

    chat.fill("#message", "two")
    chat.get_by_role("button", name="But not").click()
    chat.reload()
    begin(chat)
    expect_reply(chat, vm, [], "one")
    chat.locator("#turns .token").first.click()
    expect(chat.locator("#record")).to_contain_text("pushing away from “b”")
    chat.locator("#message").press("Enter")
    expect_reply(chat, vm, first, "two")


def test_a_browser_with_little_room_keeps_the_text(chat, vm):
    send(chat, vm, [], "one")
    chat.evaluate("""() => {
        for (let size = 2 ** 23; size > 1; size /= 2) {
            try { sessionStorage.setItem(size, "x".repeat(size)); } catch {}
        }
        sessionStorage.setItem(2 ** 22, "x".repeat(2 ** 22 - 8000));
    }""")
    chat.reload()
    expect_reply(chat, vm, [], "one")
    chat.locator("#turns .token").first.click()
    expect(chat.locator("#record")).to_contain_text("no room")
