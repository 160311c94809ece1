import json
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

import sb3_lab
from sb3_lab import play, train
from sb3_lab.games.labyrinth import seated_game
from sb3_lab.games.labyrinth.advice import Adviser
from sb3_lab.games.labyrinth.web import rooms, server
from sb3_lab.runs.evaluation.evaluations import read_evaluations
from sb3_lab_envs.labyrinth.table import Table
from tests.playing.web import Site, parse_request, select_move
from tests.systems import needs_signals


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return Site("--seed", 1, "-f", tmp_path_factory.mktemp("no_runs"))


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("logs")
    flags = ["--algo", "random", "-n", "8", "-f", str(directory), "--no-gif", "-params", "final_episodes:2"]
    assert train.main([*flags, "--env", "Labyrinth5x5-v0", "--eval-freq", "8", "--eval-episodes", "2"]) == 0
    assert train.main([*flags, "--env", "CartPole-v1", "--eval-freq", "0"]) == 0
    return directory


@needs_signals
def test_the_command_prints_its_address_first_serves_there_and_stops_on_ctrl_c(tmp_path):
    command = [sys.executable, "-m", "sb3_lab.play", "--web", "--port", "0", "--no-browser", "-f", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:")
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert b"<title>Labyrinth" in direct.open(address).read()
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0 and not process.stderr.read()
        finally:
            process.kill()


def test_with_host_links_use_this_machines_address_on_the_network(monkeypatch):
    class ClaimsEveryAddress(socket.socket):
        def getsockname(self):
            return "0.0.0.0", super().getsockname()[1]

    interfaces = {"lo": "127.0.0.1", "bridge": "172.17.0.1", "unplugged": "192.168.9.9", "wifi": "10.0.0.5"}
    addresses = {
        name: [SimpleNamespace(family=socket.AF_INET, address=ip_address)] for name, ip_address in interfaces.items()
    }
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {n: SimpleNamespace(isup=n != "unplugged") for n in interfaces})
    with ClaimsEveryAddress(fileno=socket.create_server(("127.0.0.1", 0)).detach()) as listener:
        monkeypatch.setattr(server, "_listen", lambda host, port: listener)
        monkeypatch.setattr(server.waitress, "create_server", mock.Mock())
        shared = server.Server(parse_request("--host"))
    assert (shared.address, shared.shared_at) == (f"http://127.0.0.1:{shared.port}/", f"http://10.0.0.5:{shared.port}/")
    for name, status in [("10.0.0.5", 200), (socket.gethostname(), 200), ("example.org", 403)]:
        assert shared.app.test_client().get("/", headers={"Host": f"{name}:1"}, buffered=True).status_code == status


def test_a_busy_port_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert play.main(["--web", "--port", str(port)]) == 2
    assert f"Port {port} is in use" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        ("--web --env FlappyBird-v0", "has no web page"),
        ("--web --port 0 --seats human gredy", "Did you mean 'greedy'?"),
        ("--web --port 0 --env-kwargs size:6", "odd"),
        ("--web --port 70000", "from 0 to 65535"),
        ("--port 8000", "Add --web"),
    ],
)
def test_a_mistake_in_the_flags_gets_one_line(flags, expected_error, capsys):
    assert play.main(flags.split()) == 2
    output = capsys.readouterr()
    assert expected_error in output.err and len(output.err.splitlines()) == 1 and not output.out


def test_the_flags_fill_in_the_start_screen(logs):
    def get_defaults(*flags, **options):
        return Site("-f", logs, *flags, **options).ask("lobby").json["usual"]

    run = logs / "random/Labyrinth5x5-v0_1"
    assert get_defaults() == {"size": 7, "seats": ["human", "shipped"], "lookahead": False}
    assert get_defaults("--watch", "--lookahead", "--env-kwargs", "size:9") == {
        "size": 9,
        "seats": ["shipped", "greedy"],
        "lookahead": True,
    }
    assert get_defaults("--agent", run) == {"size": 5, "seats": ["human", f"flag:{run}"], "lookahead": False}
    people = ["--seats", "search", "human", "Human"]
    assert get_defaults(*people)["seats"] == ["search", "human", "human"]
    assert get_defaults(*people, shared_at="http://laptop:1/")["seats"] == ["search", "human", "guest"]


def test_only_the_listed_runs_can_be_chosen_and_each_shows_its_score(logs, tmp_path):
    run = logs / "random/Labyrinth5x5-v0_1"
    shutil.copytree(logs, tmp_path / "logs")
    (shutil.copytree(run, tmp_path / "logs/damaged") / "config.yml").write_text("{")
    shutil.copytree(run, tmp_path / "elsewhere")
    site = Site("-f", tmp_path / "logs")
    [offer] = [offer for offer in site.ask("lobby").json["offers"] if offer["group"] == "Your runs"]
    win_rate = read_evaluations(run / "evaluations.npz")[-1].measure.value
    assert (offer["label"], offer["note"]) == (
        "random/Labyrinth5x5-v0_1",
        f"win rate {win_rate:.1%} against greedy on 5x5",
    )
    visitor = site.start(offer["id"], "human")
    assert visitor.post("advance").json["turns"][0]["route"]
    for unlisted in (str(run), f"run:{run}", f"flag:{run}", "run:../elsewhere", "run:damaged", "Labyrinth-v0"):
        response = site.ask("games", body={"size": 5, "seats": ["human", unlisted]})
        assert response.status_code == 422 and "not on the list" in response.json["error"]
    assert "only on size 5" in site.ask("games", body={"size": 7, "seats": ["human", offer["id"]]}).json["error"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),  # as through a tunnel
        ({"Host": "[::1]:8642"}, 200),
        ({"Host": "example.org"}, 403),
        ({"Host": "127.0.0.1.example.org:8642"}, 403),
        ({"Host": "localhost:1@example.org"}, 403),
        ({"Origin": "http://example.org"}, 403),
        ({"Origin": "http://localhost:8888"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_foreign_hosts_and_origins_are_refused(site, headers, status):
    assert site.ask("games", body={"size": 5, "seats": ["human"]}, headers=headers).status_code == status
    assert site.client.get("/", headers=headers, buffered=True).status_code == status


def test_another_device_needs_the_printed_key_to_start_games_and_only_a_link_to_join(tmp_path):
    site = Site("-f", tmp_path, names=["laptop"], shared_at="http://laptop:1/")
    remote = {"headers": {"Host": "laptop:1"}, "environ_overrides": {"REMOTE_ADDR": "192.0.2.7"}}
    assert site.ask("lobby", **remote).status_code == 403
    assert site.ask("games", "é", {"size": 5, "seats": ["human"]}, **remote).status_code == 403
    assert site.ask("lobby", site.guard.host_key, **remote).status_code == 200
    state = site.start("human", "guest").get().json
    assert state["sharedAt"] == "http://laptop:1/"
    assert site.ask("invitation", state["seats"][1]["invitation"], {"browser": "x" * 16}, **remote).json["key"]


def test_an_illegal_stale_or_doubled_move_is_explained_and_changes_nothing(site):
    visitor = site.start("greedy", "human")

    def assert_rejected(status, reason, endpoint, **body):
        before = visitor.get().json
        response = visitor.post(endpoint, **body)
        assert (response.status_code, reason in response.json["error"], visitor.get().json) == (status, True, before)

    assert_rejected(403, "not your turn", "push", rotation=0, insertion=0)
    barred = visitor.post("advance").json["board"]["barred"]
    assert_rejected(409, "moved on", "advance", step=0)
    assert_rejected(409, "not a computer's turn", "advance")
    assert_rejected(409, "once this game is over", "rematch")
    assert_rejected(422, "First shift", "walk", cell=24)
    assert_rejected(422, "no shift to take back", "take-back")
    assert_rejected(422, "undo the last shift", "push", rotation=0, insertion=barred)
    for rotation, insertion in [(4, 0), (0, 8), (0, -1), (-1, 0), (10**30, 0)]:
        assert_rejected(422, "no such shift", "push", rotation=rotation, insertion=insertion)
    assert_rejected(400, "rotation", "push", rotation="1", insertion=0)
    assert_rejected(400, "insertion", "push", rotation=1)
    rotation, insertion, cell = select_move(visitor.game)
    pushed = visitor.post("push", rotation=rotation, insertion=insertion).json
    for unlit in (min(set(range(25)) - set(map(int, pushed["pushed"]["walks"]))), -1, 25):
        assert_rejected(422, "No corridor", "walk", cell=unlit)
    assert visitor.post("walk", cell=cell).status_code == 200
    assert_rejected(409, "moved on", "walk", cell=cell, step=pushed["step"])
    visitor.finish()
    assert_rejected(409, "is over", "push", rotation=0, insertion=0)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b"[" * 5000, 400),
        (b'{"size": 5, "seats": []}', 400),
        (b'{"size": 5, "seats": ["human"], "cards": 0}', 400),
        (json.dumps({"size": 5, "seats": ["human"] * 5}).encode(), 400),
        (b'{"size": 6, "seats": ["human"]}', 422),
        (b'{"size": 1000001, "seats": ["human"]}', 422),
        (b" " * 10_000, 413),
    ],
    ids=range(8),
)
def test_a_malformed_or_oversized_request_is_refused(site, body, status):
    response = site.client.post("/api/games", data=body)
    assert response.status_code == status and response.json["error"]


def test_at_the_limit_a_finished_or_abandoned_game_makes_room_but_never_one_in_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(rooms, "MAX_GAMES", 2)
    site, game_request = Site("-f", tmp_path), {"size": 5, "seats": ["human"]}
    first, second = site.start("human"), site.start("human", cards=1)
    first.take_turn()
    assert site.ask("games", body=game_request).status_code == 429
    second.finish()
    third = site.start("human")
    assert [client.get().status_code for client in (first, second, third)] == [200, 404, 200]
    monkeypatch.setattr(rooms, "UNPLAYED_IDLE_TIMEOUT", -1)
    site.start("human").take_turn()
    assert [client.get().status_code for client in (first, third)] == [200, 404]
    assert site.ask("games", body=game_request).status_code == 429
    monkeypatch.setattr(rooms, "IDLE_TIMEOUT", -1)
    assert site.ask("games", body=game_request).status_code == 200


def test_games_do_not_mix_and_one_that_never_ends_is_a_draw(site, monkeypatch):
    monkeypatch.setattr(seated_game, "MAX_TURNS", 3)
    watched, other = site.start("random", "random"), site.start("random", "random")
    before = other.get().json
    watched.finish()
    assert (watched.get().json["phase"], watched.get().json["winner"]) == ("over", None)
    assert other.get().json == before and before["board"] != site.start("random", "random").get().json["board"]


@pytest.mark.parametrize(("size", "players"), [(5, 1), (7, 2), (9, 4)])
def test_the_advisers_values_are_the_agents_own(size, players):
    agent, table = sb3_lab.pretrained("Labyrinth-v0", device="cpu"), Table(size, players, seed=size)
    adviser = Adviser("agent", agent.q_net)
    for _ in range(8):
        observations = table.observation()
        with torch.no_grad():
            expected = agent.q_net.outputs(agent.policy.obs_to_tensor(observations)[0]).numpy().ravel()
        np.testing.assert_allclose(adviser.values(table).ravel(), expected, rtol=1e-5)
        assert (np.isfinite(expected) == observations["action_mask"]).all()
        best = adviser.get_best_moves(table, 3)
        assert best[0].value == pytest.approx(expected[agent.predict(observations, deterministic=True)[0]])
        assert best[0].value >= best[1].value >= best[2].value and len({move.turn.insertion for move in best}) == 3
        table.play(table.choice_of("random"))


def test_the_review_finds_the_one_turn_in_which_the_advice_was_ignored(site):
    visitor, blunder = site.start("human", "greedy", cards=3), None
    assert visitor.get("review").status_code == 409
    while not visitor.game.over:
        if visitor.game.mover == 1:
            visitor.post("advance")
            continue
        best = visitor.get("advice").json["moves"][0]
        visitor.post("push", rotation=best["rotation"], insertion=best["insertion"])
        walks = visitor.get("advice").json["walks"]
        assert walks[str(best["route"][-1])] == best["value"] == max(walks.values())
        cell, worst = best["route"][-1], min(walks, key=walks.get)
        if not blunder and walks[worst] < best["value"] - 0.2:
            blunder, cell = (len(visitor.game.turns), best["value"] - walks[worst]), int(worst)
        visitor.post("walk", cell=cell)
    [mistake] = visitor.get("review").json["mistakes"]
    assert (mistake["number"], mistake["loss"]) == pytest.approx(blunder, abs=0.02)
