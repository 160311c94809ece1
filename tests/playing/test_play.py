"""The command is run whole. A script stands in for the person: it sees each frame and posts real pygame events."""

import pytest

import sb3_lab.playing.loop
from sb3_lab import play, registry, train
from sb3_lab.games.labyrinth.seated_game import find_route
from sb3_lab.games.labyrinth.window.view import HINT_BUTTON, KEEP_BUTTON, NEW_GAME_BUTTON
from sb3_lab_envs.drawing import pygame, to_array
from sb3_lab_envs.labyrinth.render import Geometry
from sb3_lab_envs.labyrinth.sprites import SEAT_COLOURS
from sb3_lab_envs.window import Window

SMALL, GEOMETRY = ["--env", "Labyrinth5x5-v0", "--seed", "3"], Geometry(5)
MAX_FRAMES = 20_000
SNAIL_GAME = """
import gymnasium, pygame
from sb3_lab.playing.loop import WindowGame, get_key
from sb3_lab.registry import GameSpec, register

class Snail(WindowGame):
    fps = 30

    def __init__(self, request):
        self.title, self.keys = f"{request.env} with seed {request.seed}", []

    def next_frame(self):
        return pygame.Surface((40, 40))

    def handle(self, event):
        self.keys += filter(None, [get_key(event)])

gymnasium.register("Snail-v0", "gymnasium.envs.classic_control:CartPoleEnv")
register(GameSpec("Snail", ("Snail-v0",), window=Snail))
"""


def press(key):
    pygame.event.post(pygame.Event(pygame.KEYDOWN, key=key))


def click(rect):
    pygame.event.post(pygame.Event(pygame.MOUSEBUTTONDOWN, button=1, pos=rect.center))


def wait_until(condition):
    for _ in range(MAX_FRAMES):
        if condition():
            return
        yield
    raise AssertionError("The game got stuck.")


def skip_frames(count):
    yield from range(count)


@pytest.fixture
def run_script(monkeypatch):
    def run(script, *flags):
        present, run_window, steps = Window.present, sb3_lab.playing.loop.run_window, []

        def start(game):
            steps.append(script(game))
            run_window(game)

        def look(window, surface):
            window.fps = 0
            present(window, surface)
            if next(steps[0], "over") == "over":
                press(pygame.K_ESCAPE)

        with monkeypatch.context() as patch:
            patch.setattr(sb3_lab.playing.loop, "run_window", start)
            patch.setattr(Window, "present", look)
            assert play.main(list(map(str, flags))) == 0
        assert steps[0].gi_frame is None and not pygame.display.get_init()

    return run


def is_asked_to_shift(game):
    return "Enter pushes" in game.view.keys


def test_a_person_wins_a_whole_game_with_the_mouse(run_script):
    def script(game):
        while game.table.winner is None:
            shift, cell = divmod(game.table.choice_of("search"), 25)
            expected = game.table.preview(shift, 0)
            for _ in range(shift // 8):
                click(GEOMETRY.spare_rect)
            click(GEOMETRY.arrow_rect(shift % 8))
            yield from wait_until(lambda: game.view.slide)
            yield from wait_until(lambda: game.view.lit)
            assert game.view.scene == expected and list(game.view.lit) == game.table.destinations(shift)
            click(GEOMETRY.cell_rect(cell))
            yield from wait_until(lambda: game.table.mover == 1 or game.table.winner is not None)
            assert game.table.scene(0).pawns[0] == cell
            yield from wait_until(lambda: is_asked_to_shift(game) or game.view.scene.winner is not None)
        assert game.view.message == "You win!" and game.view.scene.cards_left[0] == 0
        click(NEW_GAME_BUTTON)
        yield
        assert game.view.scene.cards_left == [6, 6] and is_asked_to_shift(game)

    run_script(script, *SMALL, "--seats", "human", "random")


def test_hints_and_enter_play_a_whole_solo_game(run_script):
    def script(game):
        for _ in range(15):
            press(pygame.K_h)
            press(pygame.K_RETURN)
            yield from wait_until(lambda: game.view.lit)
            assert game.view.cursor == game.view.hinted_cell
            press(pygame.K_RETURN)
            yield from wait_until(lambda: is_asked_to_shift(game) or game.view.scene.winner == 0)
            if game.table.winner == 0:
                break
        assert game.table.winner == 0

    run_script(script, *SMALL, "--seats", "human")


def test_the_keyboard_turns_the_spare_aims_pushes_and_takes_back(run_script):
    def script(game):
        before = game.view.scene
        for key in (pygame.K_r, pygame.K_RIGHT, pygame.K_RIGHT, pygame.K_RIGHT, pygame.K_RETURN):
            press(key)
        yield from wait_until(lambda: game.view.lit)
        assert game.view.scene == game.table.preview(1 * 8 + 2, 0)
        press(pygame.K_BACKSPACE)
        yield
        assert game.view.scene == before and is_asked_to_shift(game)

    run_script(script, *SMALL, "--seats", "human", "greedy")


def test_wrong_clicks_are_explained_and_cost_no_turn(run_script):
    def script(game):
        yield from wait_until(lambda: is_asked_to_shift(game))
        before = game.table.scene(1)
        click(GEOMETRY.arrow_rect(before.barred))
        yield
        assert "undo the last shift" in game.view.message
        click(GEOMETRY.cell_rect(12))
        yield
        assert "First shift" in game.view.message
        click(GEOMETRY.arrow_rect((before.barred + 1) % 8))
        yield from wait_until(lambda: game.view.lit)
        click(GEOMETRY.cell_rect(min(set(range(25)) - set(game.view.lit))))
        yield
        assert "No corridor" in game.view.message and game.table.scene(1) == before
        click(HINT_BUTTON)
        yield
        assert game.view.hinted_cell in game.view.lit

    run_script(script, *SMALL, "--seats", "greedy", "human")


def test_the_last_move_stays_marked_and_a_game_is_discarded_only_after_a_yes(run_script):
    def script(game):
        yield from wait_until(lambda: is_asked_to_shift(game))
        before, last = game.view, game.view.last_turn
        assert last.seat == 0 and last.route[-1] == before.scene.pawns[0]
        edge = GEOMETRY.cell_rect(GEOMETRY.line_cells(last.insertion)[0])
        assert SEAT_COLOURS[0] in {pygame.display.get_surface().get_at(at)[:3] for at in (edge.midtop, edge.midleft)}
        for refuse in (lambda: press(pygame.K_ESCAPE), lambda: press(pygame.K_n), lambda: click(KEEP_BUTTON)):
            press(pygame.K_n)
            yield
            assert game.view.asks_to_discard
            refuse()
            yield
            assert game.view == before
        press(pygame.K_n)
        press(pygame.K_y)
        yield
        assert game.view.last_turn is None and game.view.scene.tiles != before.scene.tiles

    run_script(script, *SMALL, "--seats", "greedy", "human")


def test_no_person_is_shown_anothers_card(run_script):
    def script(game):
        shown = set()
        while game.table.mover < 2:
            shown.add((game.table.mover, game.view.scene.viewer))
            yield
        yield from skip_frames(60)
        assert shown == {(0, None), (1, None)} and game.view.scene.viewer is None
        press(pygame.K_SPACE)
        yield
        assert game.view.scene.viewer == 2

    run_script(script, *SMALL, "--seats", "greedy", "search", "human", "human")


def test_a_pawn_walks_along_corridors_to_exactly_the_legal_cells(run_script):
    def script(game):
        yield
        for shift in range(32):
            scene, legal = game.table.preview(shift, 0), game.table.destinations(shift)
            for cell in legal:
                assert set(find_route(scene, scene.pawns[0], cell)) <= set(legal)
            for cell in set(range(25)) - set(legal):
                with pytest.raises(KeyError):
                    find_route(scene, scene.pawns[0], cell)

    run_script(script, *SMALL, "--seats", "human", "greedy")


def test_the_space_bar_flies_the_bird_past_pipes_and_starts_again(run_script):
    def script(game):
        waiting = to_array(pygame.display.get_surface())
        yield from skip_frames(5)
        assert (to_array(pygame.display.get_surface()) == waiting).all()
        press(pygame.K_SPACE)
        yield
        while game.score < 2:
            assert not game.ended
            if game.observation[1] < -0.5:
                press(pygame.K_SPACE)
            yield
        yield from wait_until(lambda: game.ended)
        press(pygame.K_SPACE)
        yield from skip_frames(15)
        assert game.ended
        press(pygame.K_SPACE)
        yield
        assert (game.flying, game.score, game.best) == (True, 0, 2)

    run_script(script, "--env", "FlappyBird-v0", "--seed", "3")


def trained(directory, env_id):
    flags = ["--algo", "random", "--env", env_id, "-n", "8", "-f", str(directory), "--eval-freq", "0", "--no-gif"]
    assert train.main([*flags, "-params", "final_episodes:2"]) == 0
    return directory / "random" / f"{env_id}_1"


def test_an_agent_of_any_environment_can_be_watched(run_script, tmp_path, capsys):
    def script(game):
        press(pygame.K_UP)
        yield from wait_until(lambda: len(game.returns) == 2)
        assert game.speed == 2 and min(game.returns) >= 8

    run = trained(tmp_path, "CartPole-v1")
    run_script(script, "--agent", run)
    assert "Episode 2: return" in capsys.readouterr().out
    assert play.main(["--agent", str(run), "--env", "FlappyBird-v0"]) == 2
    assert "was trained on CartPole-v1" in capsys.readouterr().err


def test_a_users_registered_game_brings_its_own_window(run_script, tmp_path, monkeypatch):
    def script(game):
        press(pygame.K_a)
        yield
        assert (game.title, game.keys) == ("Snail-v0 with seed 7", [pygame.K_a])

    (tmp_path / "snail_game.py").write_text(SNAIL_GAME)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_custom_games", {})
    run_script(script, "--gym-packages", "snail_game", "--env", "Snail-v0", "--seed", 7)


def test_with_no_arguments_the_shipped_agent_is_the_opponent(run_script, tmp_path, monkeypatch, capsys):
    def script(game):
        assert game.view.names == ("Red (you)", "Blue (agent)") and game.view.scene.size == 7
        click(Geometry(7).arrow_rect(0))
        yield from wait_until(lambda: game.view.lit)
        press(pygame.K_RETURN)
        yield from wait_until(lambda: game.table.mover == 1)
        yield from wait_until(lambda: is_asked_to_shift(game))
        assert "illegal" not in game.view.message

    run = trained(tmp_path, "Labyrinth-v0").rename(tmp_path / "Labyrinth-v0")
    monkeypatch.setattr("sb3_lab.runs.directory.loading.AGENTS", tmp_path)
    run_script(script)
    assert play.main(["--seats", "human", str(run), "greedy"]) == 2
    assert "only on size 7 with 2 players" in capsys.readouterr().err


@pytest.mark.parametrize("display", ["", "gone"])
def test_without_a_display_it_points_to_a_video(display, monkeypatch, capsys):
    monkeypatch.setenv("DISPLAY", display)
    monkeypatch.delenv("SDL_VIDEODRIVER")
    monkeypatch.setattr(pygame.display, "init", lambda: None)
    monkeypatch.setattr(pygame.display, "get_driver", lambda: "offscreen")
    assert play.main([]) == 2
    expected_error = capsys.readouterr().err
    assert "evaluate Labyrinth-v0 --video" in expected_error and "--web" in expected_error


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        ("--seats human gredy", "Did you mean 'greedy'?"),
        ("--seats human human human human human", "1 to 4"),
        ("--seats humn greedy", "Did you mean 'human'?"),
        ("--agent blocker", "--seats human blocker"),
        ("--env FlapyBird-v0", "Did you mean 'FlappyBird-v0'?"),
        ("--env CartPole-v1", "--agent RUN"),
        ("--env FlappyBird-v0 --seats human", "for Labyrinth"),
        ("--env FlappyBird-v0 --env-kwargs gap:easy", "no keyword 'gap'"),
        ("--env-kwargs size:6", "odd"),
    ],
)
def test_a_mistake_gets_one_line(flags, expected_error, capsys):
    assert play.main(flags.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_error in line
