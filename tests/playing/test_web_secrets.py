"""A card is secret if changing it changes nothing that the others are sent, whatever field it might hide in."""

import contextlib
import itertools

import numpy as np
import pytest

from sb3_lab.games.labyrinth.web import messages, rooms
from tests.playing.web import Site, select_move


@contextlib.contextmanager
def swap_hidden_cards(game, seat):
    """Every card that ``seat`` cannot know becomes another, in the game and in its record of earlier turns."""
    record = game.table.tables.games[0]
    hidden = [card for card in record["unfound"].nonzero()[0] if card != game.table.scene(seat).card]
    swap = np.arange(len(record["deck"]))
    swap[hidden] = np.roll(hidden, 1)
    decks = [table.tables.games["deck"] for table in (game.table, *(turn.before for turn in game.turns))]
    true_decks = [deck.copy() for deck in decks]
    for deck in decks:
        deck[:] = swap[deck]
    yield
    for deck, true_deck in zip(decks, true_decks, strict=True):
        deck[:] = true_deck


def collect_responses(seat, swaps, monkeypatch):
    """To one seat in a whole game of two people and the agent, though it asks for everything at every step."""
    keys = map("secret {}".format, itertools.count())
    monkeypatch.setattr(rooms, "generate_secret", lambda: next(keys))
    site, sent = Site("--seed", 4), []
    host = site.start("human", "guest", "shipped", cards=3)
    people = [host, site.join(host.get().json["seats"][1]["invitation"])]
    observer, game = people[seat], host.game

    def hidden():
        return swap_hidden_cards(game, seat) if swaps else contextlib.nullcontext()

    def query_all_endpoints():
        with hidden():
            responses = [observer.get(endpoint) for endpoint in ("", "advice", "review")]
            responses += (
                []
                if game.mover == seat
                else [observer.post("show-card"), observer.post("push", rotation=0, insertion=0)]
            )
        sent.extend((response.status_code, response.data) for response in responses)

    def act(visitor, endpoint, **body):
        """A move needs the true cards, so its answer is held to be the same as a look just after it."""
        response = visitor.post(endpoint, **body)
        assert response.status_code == 200 and response.data == visitor.get().data
        query_all_endpoints()

    query_all_endpoints()
    while not game.over:
        if game.mover == 2:
            act(observer, "advance")
        else:
            mover, (rotation, insertion, cell) = people[game.mover], select_move(game, "greedy")
            act(mover, "push", rotation=rotation, insertion=insertion)
            act(mover, "walk", cell=cell)
    assert not any(people[1 - seat].key.encode() in data for _, data in sent)
    return sent


@pytest.mark.parametrize("seat", [0, 1], ids=["host", "guest"])
def test_nothing_sent_to_a_seat_in_a_whole_game_depends_on_a_hidden_card(seat, monkeypatch):
    sent = collect_responses(seat, False, monkeypatch)
    assert sent == collect_responses(seat, True, monkeypatch)
    assert all(any(word in data for _, data in sent) for word in (b'"moves"', b'"mistakes"', b'"found":['))


def test_a_leak_would_be_noticed(monkeypatch):
    original = messages._serialize_turn
    monkeypatch.setattr(
        messages, "_serialize_turn", lambda turn, with_board: original(turn, with_board) | {"aim": get_target(turn)}
    )
    assert collect_responses(0, False, monkeypatch) != collect_responses(0, True, monkeypatch)


def get_target(turn):
    return turn.before.scene(turn.seat).target


def test_a_link_opens_its_seat_to_one_browser_so_its_sender_cannot_look():
    site = Site()
    host = site.start("human", "guest")
    invitation = host.get().json["seats"][1]["invitation"]
    assert site.ask("game", invitation).status_code == 404
    guest = site.join(invitation)
    assert guest.get().json["card"]["seat"] == 1 and site.join(invitation).key == guest.key
    assert site.ask("invitation", invitation, {"browser": "the host's own browser"}).status_code == 403


def test_only_the_host_invites_again_and_the_old_key_lasts_until_the_new_link_is_accepted():
    site = Site()
    host = site.start("human", "guest")
    guest = site.join(old_invitation := host.get().json["seats"][1]["invitation"])
    assert (guest.post("reinvite", seat=1).status_code, host.post("reinvite", seat=0).status_code) == (403, 422)
    invitation = host.post("reinvite", seat=1).json["seats"][1]["invitation"]
    assert (guest.get().status_code, site.ask("invitation", old_invitation).status_code) == (200, 410)
    moved_guest = site.join(invitation, "the guest's other browser")
    assert (guest.get().status_code, moved_guest.get().json["card"]["seat"]) == (410, 1)
    assert site.join(invitation, "the guest's other browser").key == moved_guest.key


def test_a_guest_is_not_sent_anothers_link_and_a_host_without_a_seat_sees_no_card():
    site = Site()
    host = site.start("guest", "guest")
    guest = site.join(host.get().json["seats"][0]["invitation"])
    assert [seat["invitation"] for seat in guest.get().json["seats"]] == [None, None]
    assert host.get().json["card"] is None and host.get("advice").status_code == 403


def test_at_a_shared_screen_a_card_is_sent_only_once_its_owner_asks():
    screen = Site().start("human", "human")
    for seat in (0, 1):
        assert screen.get().json["card"] is None and screen.get("advice").status_code == 403
        assert screen.post("show-card").json["card"]["seat"] == seat
        screen.take_turn()
