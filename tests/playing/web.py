"""A server made from the command's flags, and a page's part in a game without the page."""

from unittest import mock

from sb3_lab import play
from sb3_lab.games.labyrinth.web import server
from sb3_lab.games.labyrinth.web.app import make_app
from sb3_lab.games.labyrinth.web.guard import Guard
from sb3_lab.games.labyrinth.web.roster import Roster
from sb3_lab_envs.labyrinth.board import insertions


def parse_request(*flags):
    with mock.patch.object(server, "serve") as serve:
        assert play.main(["--web", "--port", "0", *map(str, flags)]) == 0
    return serve.call_args.args[0]


class Site:
    def __init__(self, *flags, names=(), shared_at=None):
        request, self.guard = parse_request(*flags), Guard(names)
        self.app = make_app(request, Roster(request, shared_at is not None), self.guard, shared_at)
        self.client = self.app.test_client()

    def ask(self, path, key="", body=None, **options):
        headers = {"Authorization": f"Bearer {key}", **options.pop("headers", {})}
        method = "GET" if body is None else "POST"
        return self.client.open(f"/api/{path}", method=method, json=body, headers=headers, **options)

    def start(self, *seats, size=5, **overrides):
        response = self.ask("games", body={"size": size, "seats": seats, **overrides})
        assert response.status_code == 200, response.json
        return GameClient(self, response.json["key"])

    def join(self, invitation, browser="the guest's own browser"):
        return GameClient(self, self.ask("invitation", invitation, {"browser": browser}).json["key"])


class GameClient:
    def __init__(self, site, key):
        self.site, self.key = site, key
        self.game = site.app.extensions["rooms"].find_by_key(key).room.game

    def get(self, endpoint=""):
        return self.site.ask(f"game/{endpoint}".rstrip("/"), self.key)

    def post(self, endpoint, **body):
        return self.site.ask(f"game/{endpoint}", self.key, {"step": self.get().json["step"]} | body)

    def take_turn(self, player="search"):
        rotation, insertion, cell = select_move(self.game, player)
        assert self.post("push", rotation=rotation, insertion=insertion).status_code == 200
        assert self.post("walk", cell=cell).status_code == 200

    def finish(self, player="search"):
        while not self.game.over:
            self.take_turn(player) if self.game.mover in self.game.people else self.post("advance")


def select_move(game, player="search"):
    """What ``player`` would do in the mover's place. It draws on a copy's chance, so the game's own is untouched."""
    shift, cell = divmod(game.table.copy().choice_of(player), game.table.size**2)
    return *divmod(shift, insertions(game.table.size)), cell
