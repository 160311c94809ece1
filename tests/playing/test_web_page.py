"""Chromium plays whole games on the page. A built-in player says what to do, and the page is how it gets done."""

import os
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from sb3_lab.games.labyrinth.seated_game import Turn, get_neighbor
from sb3_lab.games.labyrinth.web.server import Server
from sb3_lab.runs.directory.loading import get_pretrained_directory
from tests.playing.web import parse_request, select_move

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PHONE = {"viewport": {"width": 390, "height": 760}, "has_touch": True, "is_mobile": True}
MARKUP_NAME = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        stop = pytest.fail if os.environ.get("SB3_LAB_TEST_BROWSER") else pytest.skip
        stop("The browser tests need chromium on PATH: apt install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", *OFFLINE_FLAGS])


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    shutil.copytree(get_pretrained_directory("Labyrinth-v0").path, logs / MARKUP_NAME)
    server = Server(parse_request("--env", "Labyrinth5x5-v0", "--seed", 2, "-f", logs))
    server.thread.start()
    return server


@pytest.fixture
def visit(browser, server):
    """Opens a page in a browser of its own. No page may raise an error, or ask for anything from elsewhere."""
    contexts, errors, hosts = [], [], set()

    def open_page(address=server.address, **options):
        contexts.append(browser.new_context(**{"reduced_motion": "reduce"} | options))
        page = contexts[-1].new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", errors.append)
        page.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
        page.goto(address)
        return Person(page, server)

    yield open_page
    for context in contexts:
        context.close()
    assert not errors and hosts - {""} == {f"127.0.0.1:{server.port}"}


class Person:
    def __init__(self, page, server):
        self.page, self._rooms = page, server.app.extensions["rooms"]

    @property
    def room(self):
        return self._rooms.find_by_key(self.page.url.partition("#game=")[2]).room

    @property
    def game(self):
        return self.room.game

    def start(self, *seats):
        self.page.check("[name=pace][value=quick]")
        self.page.check(f"[name=count][value='{len(seats)}']")
        for seat, who in enumerate(seats):
            self.page.locator("#seat-choices select").nth(seat).select_option(who)
        self.page.click("#start")
        self.page.wait_for_selector("#game[data-phase]")

    def wait_for(self, *phases):
        ready = ", ".join(f"#game[aria-busy=false][data-phase={phase}]" for phase in phases)
        return self.page.locator(ready).get_attribute("data-phase")

    def press(self, selector, by):
        """At its place on the screen, so that whatever covered it would take the press."""
        box = self.page.locator(selector).bounding_box()
        point = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        self.page.touchscreen.tap(*point) if by == "touch" else self.page.mouse.click(*point)

    def take_turn(self, by="mouse", player="search", on_pushed=lambda: None):
        rotation, insertion, cell = select_move(self.game, player)
        number = len(self.game.turns)
        for _ in range(rotation):
            self.press("#spare", by)
        self.press(f"[data-insertion='{insertion}']", by)
        self.wait_for("walk")
        on_pushed()
        assert self.lit() == self.game.table.destinations(rotation * 8 + insertion)
        self.press(f"[data-cell='{cell}']", by)
        self.wait_for("shift", "waiting", "handover", "over")
        assert self.game.turns[number].action == (rotation * 8 + insertion) * 25 + cell

    def lit(self):
        return self.page.eval_on_selector_all(".cell.lit", "cells => cells.map(cell => +cell.dataset.cell)")

    def reload(self):
        before = self.page.locator("#game").aria_snapshot()
        self.page.reload()
        self.wait_for("shift", "walk")
        assert self.page.locator("#game").aria_snapshot() == before

    def expect_text(self, selector, text):
        expect(self.page.locator(selector)).to_contain_text(text)


def test_a_whole_game_by_mouse_with_a_reload_in_the_middle_and_a_rematch(visit):
    person = visit()
    person.expect_text("#pitch", "home corner wins")
    person.start("human", "random")
    person.page.hover("[data-insertion='0']")
    person.expect_text("#detail", "Push column 2 down")
    assert person.page.locator(".tile.reached").count() == len(set(person.game.table.destinations(0)) - {1})
    person.page.click("[data-cell='12']")
    person.expect_text("#detail", "First shift the maze")
    person.page.click("[data-insertion='0']")
    person.wait_for("walk")
    person.page.click("#take-back")
    person.wait_for("shift")
    person.take_turn(on_pushed=person.reload)
    person.reload()
    last = person.game.turns[-1]
    expect(person.page.locator(f"[data-insertion='{last.insertion}'] .pawn-1")).to_be_visible()
    expect(person.page.locator(".line.seat-1")).to_be_visible()
    while person.wait_for("shift", "over") == "shift":
        person.take_turn()
    person.expect_text(".banner", "You win!")
    assert person.page.locator("#moves li").count() == len(person.game.turns)
    person.page.click("#rematch")
    person.wait_for("shift")
    person.expect_text("#moves", "None yet")


def test_a_whole_game_by_keyboard_alone(visit):
    person = visit()
    keys = person.page.keyboard
    person.page.wait_for_selector("#setup")
    for key in ["Tab"] * 3 + ["ArrowLeft", "Tab", "ArrowLeft", "Enter"]:  # a quick game, alone
        keys.press(key)
    person.wait_for("shift")
    for key in ("ArrowLeft", "Enter"):
        keys.press(key)
    person.wait_for("walk")
    keys.press("Backspace")
    while person.wait_for("shift", "over") == "shift":
        rotation, insertion, cell = select_move(person.game)
        turn = Turn.from_action(person.game.table, (rotation * 8 + insertion) * 25 + cell)
        clockwise = [other for other in (0, 1, 2, 3, 5, 4, 7, 6) if other != person.game.scene(None).barred]
        for key in ["r"] * rotation + ["ArrowRight"] * (clockwise.index(insertion) + 1) + ["Enter"]:
            keys.press(key)
        person.wait_for("walk")
        for start, end in zip(turn.route, turn.route[1:], strict=False):
            direction = [get_neighbor(person.game.scene(None), start, other) for other in range(4)].index(end)
            keys.press(("ArrowUp", "ArrowRight", "ArrowDown", "ArrowLeft")[direction])
        keys.press("Enter" if len(turn.route) > 1 else "s")
        person.wait_for("shift", "over")
        assert person.game.turns[-1].action == turn.action
    person.expect_text("#headline", "You win!")
    assert person.game.scene(None).cards_left == [0]


def test_a_whole_game_by_touch_on_a_phone_with_advice_and_a_review(visit):
    person = visit(**PHONE)
    person.start("human", f"run:{MARKUP_NAME}")
    person.wait_for("shift")
    person.press("#ask", "touch")
    person.expect_text("#advice-title", MARKUP_NAME)
    assert person.page.locator(".gate .tag").count() == 3 and person.page.locator("img").count() == 0
    assert person.page.evaluate("document.documentElement.scrollWidth") == 390
    while person.wait_for("shift", "over") == "shift":
        person.take_turn("touch", player="random")
    person.expect_text(".banner", "Blue wins!")
    person.press("#open-review", "touch")
    person.page.locator("#mistakes button").nth(1).tap()
    person.expect_text("#headline", "the agent's choice")
    expect(person.page.locator("#board .line.seat-0")).to_be_in_viewport()


def test_two_people_on_two_pages_through_a_dropped_connection(visit):
    host = visit()
    host.start("human", "guest")
    link = host.page.input_value("#links input")
    guest = visit(link, **PHONE)
    guest.page.tap("#join")
    guest.wait_for("waiting")
    host.page.goto("about:blank")
    host.page.go_back()
    guest.page.context.set_offline(True)
    guest.expect_text("#offline:visible", "No connection")
    host.wait_for("shift")
    host.take_turn()
    guest.page.context.set_offline(False)
    game, people = host.game, [(host, "mouse"), (guest, "touch")]
    while not game.over:
        person, by = people[game.mover]
        person.wait_for("shift")
        person.take_turn(by)
    for seat, (person, _) in enumerate(people):
        person.expect_text(".banner", "You win!" if seat == game.table.winner else " wins!")
    guest.page.tap("#rematch")
    host.expect_text("#rematch-request", "Blue would like a rematch")
    assert game.over
    host.page.click("#rematch")
    guest.wait_for("waiting")
    visit(link).expect_text("#notice", "This seat has been taken")


def test_a_move_from_a_tab_that_has_fallen_behind_is_explained_and_not_played(visit):
    person = visit()
    person.start("human")
    behind = visit(person.page.url)
    behind.wait_for("shift")
    behind.page.route("**/api/game?*", lambda look: look.abort())
    person.wait_for("shift")
    person.take_turn()
    behind.expect_text("#offline:visible", "No connection")
    with behind.page.expect_response("**/push?*"):
        behind.page.click("[data-insertion='0']")
    behind.page.unroute_all()
    behind.expect_text("#detail", "was not played")
    assert behind.page.locator("#moves .pawn").count() == 1 and person.game.pushed is None


def test_the_printed_key_is_sent_with_requests_and_leaves_the_address(visit, server):
    host = visit(f"{server.address}#host=abc")
    host.page.wait_for_selector("#setup")
    with host.page.expect_request("**/api/games") as started:
        assert host.page.url == server.address
        host.page.click("#start")
    assert started.value.headers["authorization"] == "Bearer abc"


def test_people_at_one_screen_see_a_card_only_when_they_ask(visit):
    people = visit()
    people.start("human", "human")
    for name in ("Red", "Blue"):
        people.wait_for("handover")
        assert people.page.locator("#game .ring").count() == 0
        people.page.click("#show-card")
        people.wait_for("shift")
        people.expect_text("#card-caption", f"{name}'s card")
        people.take_turn()


def test_agents_are_watched_in_motion_and_can_be_paused(visit):
    watcher = visit(reduced_motion="no-preference", viewport={"width": 400, "height": 700})
    watcher.start("shipped", "blocker")
    sliding = "document.getAnimations().some(each => each.effect.target.matches('.tiles > *'))"
    watcher.page.evaluate(f"async () => {{ while (!{sliding}) await new Promise(requestAnimationFrame) }}")
    watcher.page.keyboard.press("p")
    watcher.wait_for("computer")
    played = len(watcher.game.turns)
    watcher.page.keyboard.press("h")
    watcher.expect_text("#advice-title", "Best moves")
    watcher.page.click("#next")
    watcher.wait_for("computer")
    assert len(watcher.game.turns) == played + 1
    for button in ("#ask", "#pause", "#speed", "#speed", "#speed"):
        watcher.page.click(button)
    watcher.expect_text(".banner", " wins!")


def test_every_unfinished_game_is_listed_with_this_tabs_first(visit, server):
    first = visit()
    first.start("human", "random")
    second = Person(first.page.context.new_page(), server)
    second.page.goto(server.address)
    second.start("human")
    urls = [first.page.url, second.page.url]
    first.page.go_back()
    first.page.get_by_text("Go back to your unfinished game").click()
    assert first.page.url == urls[0]
    first.page.route("**/api/game/summary", lambda route: route.abort(), times=1)
    first.page.click("#new-game")
    expect(first.page.locator("#unfinished a")).to_have_count(2)
    assert first.page.eval_on_selector_all("#unfinished a", "links => links.map(link => link.href)") == urls


@pytest.mark.parametrize("key", ["Enter", "Space"])
def test_a_repeated_key_neither_ends_the_turn_nor_shows_the_next_card(visit, key):
    people = visit()
    people.start("human", "human")
    people.page.clock.set_fixed_time(0)
    keys = people.page.keyboard
    people.page.click("#show-card")
    people.wait_for("shift")
    keys.press("ArrowRight")
    for _ in range(3):
        keys.press(key)
        assert people.wait_for("walk", "handover") == "walk"
    people.expect_text("#detail", "again to end your turn")
    people.page.clock.set_fixed_time(1)
    for _ in range(2):
        keys.press(key)
        assert people.wait_for("handover", "shift") == "handover"
    assert len(people.game.turns) == 1


def test_a_reload_keeps_the_rotation_the_pause_and_the_speed(visit, server):
    person = visit()
    person.start("human")
    person.page.click("#rotate")
    spare_class = person.page.get_attribute("#spare .tile", "class")
    person.reload()
    assert person.page.get_attribute("#spare .tile", "class") == spare_class
    person.page.goto(server.address)
    person.start("random", "random")
    person.page.click("#speed")
    person.page.click("#pause")
    person.page.reload()
    person.expect_text("#headline", "Paused")
    person.expect_text("#speed", "2")


def test_requests_are_retried_after_a_network_cut_and_a_guest_can_be_invited_again(visit):
    def lose_response(route):
        route.fetch()
        route.abort()

    host = visit()
    host.start("guest", "human")
    guest = visit(host.page.input_value("#links input"))
    guest.page.wait_for_selector("#join")
    guest.page.route("**/api/invitation", lose_response, times=1)
    guest.page.click("#join")
    guest.wait_for("shift")
    guest.page.route("**/push?*", lose_response, times=1)
    guest.page.route("**/walk?*", lambda route: route.abort(), times=1)
    guest.take_turn(on_pushed=lambda: expect(guest.page.locator("#detail")).not_to_contain_text("not played"))
    assert len(host.game.turns) == 1

    host.page.click("#guests button")
    other_browser = visit(host.page.input_value("#links input"))
    other_browser.page.click("#join")
    other_browser.wait_for("waiting")
    guest.expect_text("#notice", "new link")


def test_the_last_move_and_a_rematch_request_stay_visible_after_the_game(visit):
    host = visit(viewport={"width": 667, "height": 375})
    host.start("human", "guest")
    guest = visit(host.page.input_value("#links input"))
    guest.page.click("#join")
    guest.wait_for("waiting")
    room = host.room
    with room.lock, room.change(room.step) as game:
        while not game.over:
            game.play(Turn.from_action(game.table, game.table.choice_of("search" if game.mover else "random")))
    host.wait_for("over")
    banner, maze = (host.page.locator(selector).bounding_box() for selector in (".banner", ".maze"))
    assert banner["y"] + banner["height"] <= maze["y"] or banner["y"] >= maze["y"] + maze["height"]
    host.page.click("#open-review")
    host.page.locator("#mistakes button").last.click()
    guest.page.click("#rematch")
    expect(host.page.get_by_text("Blue would like a rematch").last).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize(("width", "height"), [(667, 375), (568, 320), (375, 667), (1280, 720)])
def test_the_board_fits_the_viewport_and_run_names_are_not_clipped(visit, width, height):
    person = visit(viewport={"width": width, "height": height})
    person.start("human", f"run:{MARKUP_NAME}")
    for selector in ("#board", "#headline", "#rotate"):
        expect(person.page.locator(selector)).to_be_in_viewport(ratio=0.99)
    assert person.page.eval_on_selector_all("#seats b", "all => all.every(b => b.scrollWidth <= b.clientWidth)")
    assert person.page.evaluate("document.documentElement.scrollWidth") == width


def test_standing_on_the_target_is_explained(visit):
    person = visit()
    person.start("human")
    room = person.room
    with room.lock, room.change(room.step) as game:
        game.table.tables.games["pawns"][0, 0] = game.scene(0).target
    person.page.reload()
    person.expect_text("#detail", "counts only when you end a turn on it")
