"""The page as a person uses it, in headless Chromium."""

import re
from uuid import uuid4

import httpx
import pytest
from page_graphs import GATES, echo, graphs
from serving import serving
from starlette.applications import Starlette
from starlette.routing import Mount
lazy from playwright.sync_api import expect

from anabranch.checkpoint import SqliteSaver
from anabranch.server import create_app

STREAM = "**/page/threads/*/stream"


@pytest.fixture(scope="module")
def url():
    app = Starlette(routes=[Mount("/under/here", create_app(graphs(), page=True))])
    with serving(app) as base:
        yield f"{base}/under/here"


@pytest.fixture
def gate():
    name = uuid4().hex
    yield name
    GATES[name].set()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_role("textbox", name="Message")


def say(page, text):
    expect(page).to_have_title(re.compile("·"))
    expect(button(page, "Send")).to_be_visible()
    box(page).fill(text)
    box(page).press("Enter")


def replies(page):
    return page.locator("#log [data-role=ai] > .blocks > div > .prose")


def freeze(page):
    """Leaves a tab with what it shows now, as if it had been asleep."""
    page.route(STREAM, lambda route: route.abort())
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    expect(page.locator("#connection")).to_contain_text("Reconnecting")


def test_a_stale_tab_cannot_approve_a_later_question(visit, url):
    first = visit(f"{url}/#/desk")
    say(first, "It broke.")
    expect(first.locator(".question")).to_contain_text("Refund 40 EUR for order 17?")
    copy = visit(first.url)
    expect(button(copy, "Approve")).to_be_visible()
    freeze(copy)
    button(first, "Approve").click()
    expect(replies(first).last).to_contain_text("Refunded 40 EUR.")
    say(first, "Again.")
    expect(button(first, "Approve")).to_be_visible()

    button(copy, "Approve").click()
    expect(copy.locator("#notice")).to_contain_text("already answered")
    button(first, "Decline").click()
    expect(replies(first).last).to_contain_text("The refund was declined.")
    expect(first.locator("#log .call", has_text="Refunded")).to_have_count(1)


def test_questions_that_share_an_id_are_told_apart(visit, url):
    first = visit(f"{url}/#/twice")
    say(first, "Hi")
    copy = visit(first.url)
    expect(copy.locator(".question")).to_contain_text("Name?")
    freeze(copy)
    first.get_by_role("textbox", name="Answer").fill("Ada")
    first.keyboard.press("Enter")
    expect(first.locator(".question")).to_contain_text("Age?")
    button(copy, "Approve").click()
    expect(copy.locator("#notice")).to_contain_text("already answered")
    first.get_by_label("JSON").check()
    first.get_by_role("textbox", name="Answer").fill("36")
    button(first, "Answer").click()
    expect(replies(first)).to_have_text(["['Ada', 36]"])


def test_another_tab_and_a_reloaded_one_follow_the_thread(visit, url, gate):
    first = visit(f"{url}/#/echo/{gate}")
    other = visit(first.url)
    say(first, f"One |{gate}|two")
    first.reload()
    for page in (first, other):
        expect(replies(page)).to_have_text(["Re 1: One"])
    GATES[gate].set()
    for page in (first, other):
        expect(replies(page)).to_have_text(["Re 1: One two"])
        expect(page.locator("#spoken")).to_contain_text("One two")


@pytest.mark.parametrize(("graph", "cut"), [("echo", "Re 1: One"), ("theirs", "One two")])
def test_stop_keeps_the_cut_text_and_marks_it(visit, url, gate, graph, cut):
    page = visit(f"{url}/#/{graph}")
    say(page, f"One |{gate}|two")
    expect(replies(page)).to_have_text([cut])
    expect(page.locator("[data-node=model]")).to_have_attribute("data-status", "started")
    button(page, "Stop").click()
    expect(page.locator("#status")).to_have_text("Stopped")
    page.reload()
    expect(replies(page)).to_have_text([cut])
    expect(page.locator("#log [data-role=ai] .mark")).to_have_text("Cut short")
    expect(page.locator(".failure")).to_have_count(0)
    GATES["theirs"].set()
    say(page, "Next")
    expect(replies(page).last).to_have_text(re.compile("Next|three"))
    expect(replies(page).first).to_have_text(cut)
    GATES["theirs"].clear()


def test_a_model_that_fails_in_mid_answer(visit, url):
    page = visit(f"{url}/#/echo")
    say(page, "Half |fail|")
    expect(page.locator(".failure")).to_contain_text("ConnectionError: It failed on the server.")
    expect(replies(page)).to_have_text(["Re 1: Half"])
    expect(page.locator("#log [data-role=ai] .mark")).to_have_text("Cut short")
    page.get_by_role("treeitem", name="model, Failed").click()
    expect(page.locator("#detail")).to_contain_text("It failed on the server.")
    assert "secret" not in page.content()
    say(page, "Whole")
    expect(replies(page)).to_have_text(["Re 1: Half", "Re 3: Whole"])
    expect(page.locator(".failure")).to_have_count(0)


@pytest.mark.parametrize("lasting", [True, False])
def test_a_restart_in_mid_answer(visit, tmp_path, gate, lasting):
    with SqliteSaver(tmp_path / "threads.db") as saver:
        options = {"checkpointer": saver if lasting else None, "page": True, "grace": 0}
        with serving(create_app({"echo": echo()}, **options)) as url:
            page = visit(url)
            say(page, f"One |{gate}|two")
            expect(replies(page)).to_have_text(["Re 1: One"])
        expect(page.locator("#connection")).to_contain_text("Reconnecting")
        with serving(create_app({"echo": echo()}, **options), port=httpx.URL(url).port):
            expect(page.locator("#connection")).to_be_hidden()
            notice = "lost during this run" if lasting else "no longer has this thread"
            expect(page.locator("#notice")).to_contain_text(notice)
            expect(replies(page)).to_have_text(["Re 1: One"])
            say(page, "Next")
            after = ["Re 1: One", "Re 3: Next"] if lasting else ["Re 1: Next"]
            expect(replies(page)).to_have_text(after)
            page.close()


def test_offline_the_text_and_the_buttons_stay(visit, url):
    page = visit(f"{url}/#/desk")
    say(page, "It broke.")
    expect(button(page, "Approve")).to_be_visible()
    page.context.set_offline(True)
    for act in (button(page, "Approve").click, lambda: say(page, "Hello?")):
        with page.expect_event("requestfailed", lambda sent: sent.url.endswith("/runs")):
            act()
        expect(page.locator("#notice")).to_contain_text("The server cannot be reached.")
    page.context.set_offline(False)
    button(page, "Approve").click()
    expect(replies(page).last).to_contain_text("Refunded 40 EUR.")
    expect(box(page)).to_have_value("Hello?")


def test_lines_are_kept_and_a_chat_has_an_address(visit, url, gate):
    page = visit(url)
    expect(box(page)).to_be_focused()
    page.keyboard.insert_text(f"{gate}\n  b")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("c\n")
    expect(replies(page)).to_have_count(1)
    expect(box(page)).to_have_value("")
    address = page.url
    page.close()

    page = visit(address)
    assert page.locator("[data-role=human]").inner_text() == f"{gate}\n  b\nc"
    button(page, "New thread").click()
    expect(replies(page)).to_have_count(0)
    page.get_by_role("link", name=gate).click()
    expect(replies(page)).to_have_count(1)
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name=f"Delete {gate}").click()
    expect(page.get_by_role("link", name=gate)).to_have_count(0)


def test_a_reader_who_scrolls_up_is_left_alone(visit, url, gate):
    page, lines = visit(f"{url}/#/echo"), "line\n" * 80
    say(page, f"{lines}middle|{gate}|\n{lines}end")
    expect(replies(page)).to_contain_text("middle")
    at_end = "e => e.scrollHeight - e.scrollTop - e.clientHeight < 4"
    scroller = page.locator("#scroller")
    expect(page.locator("#log [data-role=ai] p").last).to_be_in_viewport()
    assert scroller.evaluate(at_end)
    scroller.evaluate("e => e.scrollTop = 100")
    GATES[gate].set()
    expect(page.locator("#status")).to_have_text("Done")
    expect(replies(page)).to_contain_text("end")
    assert scroller.evaluate("e => e.scrollTop") == 100
    button(page, "↓ Latest").click()
    assert scroller.evaluate(at_end)


def test_a_long_thread_is_drawn_from_its_end(visit, url, gate):
    body = {"assistant_id": "echo", "input": {"messages": [str(n) for n in range(149)]}}
    httpx.post(f"{url}/page/threads/{gate}/runs", json=body, trust_env=False)
    page = visit(f"{url}/#/echo/{gate}")
    expect(replies(page)).to_be_in_viewport()
    expect(page.locator("#log article")).to_have_count(100)
    button(page, "Show earlier messages").click()
    expect(page.locator("#log article")).to_have_count(150)
    expect(page.locator("#log article").nth(50)).to_be_in_viewport()


def test_a_models_text_stays_text(visit, url):
    page, markup = visit(f"{url}/#/echo"), "<img src=x onerror=alert(1)><b>Hi</b>"
    links = f"[bad](javascript:void0) [good]({url}/a) ![picture]({url}/b.png)"
    say(page, f"{markup} **bold** {links}\n```\n<i>*code*</i>\n```\n- item")
    reply = replies(page)
    expect(reply.locator("li")).to_have_text("item")
    expect(reply).to_contain_text(f"{markup} bold [bad](javascript:void0) good picture")
    expect(reply.locator("a")).to_have_text(["good", "picture"])
    expect(reply.locator("pre")).to_have_text("<i>*code*</i>")
    expect(page.locator("#log :is(img, b, i)")).to_have_count(0)
    expect(page.locator(".reasoning")).to_contain_text("Let me think.")
    expect(page.locator("#tokens-in")).to_have_text("1,200")
    expect(page.locator("#state .key")).to_have_text(["messages"])


def test_it_watches_a_run_that_another_client_began(visit, url, gate):
    page = visit(f"{url}/#/echo/{gate}")
    expect(page.locator("#empty")).to_contain_text("Send a message")
    parts = [{"type": "text", "text": f"One |{gate}|two"}]
    body = {"id": gate, "messages": [{"id": "m", "role": "user", "parts": parts}]}
    with httpx.stream("POST", f"{url}/ai-sdk/echo", json=body, trust_env=False) as theirs:
        expect(page.get_by_role("treeitem", name="reply, Running")).to_be_visible()
        expect(replies(page)).to_have_text(["Re 1: One"])
        GATES[gate].set()
        assert theirs.read().count(b'"text-delta"') == 3
    expect(replies(page)).to_have_text(["Re 1: One two"])


def test_a_form_at_phone_width_and_the_tree_by_keyboard(visit, url):
    page = visit(f"{url}/#/form")
    page.set_viewport_size({"width": 360, "height": 700})
    page.get_by_label("item").fill("7")
    page.get_by_label("count").fill("2")
    page.get_by_label("size").select_option("L")
    page.get_by_label("tags").fill('["a"')
    page.locator("#send").click()
    expect(page.locator("#notice")).to_have_text("tags is not valid JSON.")
    page.get_by_label("tags").fill('["a"]')
    page.locator("#send").click()
    expect(page.get_by_label("Output")).to_contain_text("3 L 7 ['a']")
    page.locator("#panes [value=run]").click()
    page.get_by_role("treeitem", name="till, Done").press("ArrowDown")
    expect(page.get_by_role("treeitem", name="price, Done")).to_be_focused()
    expect(page.locator("#detail")).to_contain_text("Adding up")
    page.keyboard.press("Home")
    page.keyboard.press("ArrowLeft")
    expect(page.get_by_role("treeitem")).to_have_count(1)
    page.get_by_label("Subgraph").select_option("till")
    expect(page.locator("[data-node=price]")).to_have_attribute("data-status", "completed")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_each_call_of_a_middlewares_approval_has_its_decision(visit, url):
    page = visit(f"{url}/#/reviewed")
    say(page, "Pay")
    as_asked, edited, declined = (page.get_by_role("group", name="pay").nth(n) for n in range(3))
    button(as_asked, "Approve").click()
    edited.get_by_label("Arguments").fill('{"amount": 20}')
    button(edited, "Approve").click()
    declined.get_by_label("Note").fill("Too much")
    button(declined, "Decline").click()
    expect(replies(page)).to_have_text(["Done."])
    for result in ("Paid 1", "Paid 20", "Too much"):
        expect(page.locator("#calls .call", has_text=result)).to_have_count(1)
    page.locator("#log .call summary").nth(1).click()
    expect(page.locator("#log .call[open] pre").last).to_contain_text("Paid 20")
    expect(page.locator("[data-node=tools] .count")).to_have_text("\N{MULTIPLICATION SIGN}2")


def test_it_asks_for_credentials_and_shows_a_user_their_own(visit):
    users, asked = {"Bearer t-ada": "ada", "Bearer t-bob": "bob"}, []

    def who(request):
        asked.append(str(request.url))
        return users.get(request.headers.get("authorization"))

    def sign_in(token):
        page.get_by_label("API key").fill("t-key")
        page.get_by_label("Bearer token").fill(token)
        page.keyboard.press("Enter")

    app = create_app({"echo": echo()}, page=True, api_key="t-key", authenticate=who)
    with serving(app, "hypercorn") as url:
        page = visit(f"{url}/#/echo/same")
        sign_in("t-eve")
        expect(page.get_by_role("dialog")).to_contain_text("did not accept")
        sign_in("t-ada")
        say(page, "Mine")
        expect(page.get_by_role("link", name="Mine")).to_be_visible()
        expect(page.locator("#graph-section")).to_be_hidden()
        button(page, "Sign out").click()
        sign_in("t-bob")
        say(page, "Bob's")
        expect(replies(page)).to_have_text(["Re 1: Bob's"])
        expect(page.locator("#threads .title")).to_have_text(["Bob's"])
        page.close()
    assert not [address for address in asked if "t-" in address]
