"""`play --web`: binds a port, prints its URL, and serves until Ctrl+C."""

import errno
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
import webbrowser

import psutil
import waitress

from sb3_lab.errors import UserError
from sb3_lab.games.labyrinth.web import art, messages
from sb3_lab.games.labyrinth.web.app import MAX_REQUEST_BYTES, make_app
from sb3_lab.games.labyrinth.web.guard import Guard
from sb3_lab.games.labyrinth.web.rooms import Room
from sb3_lab.games.labyrinth.web.roster import HERE, SHIPPED, Roster
from sb3_lab.playing.request import PlayRequest
from sb3_lab_envs.labyrinth.opponents import BUILT_IN

DEFAULT_PORT = 8642


class Server:
    """Binds its socket on construction, and serves once ``thread`` is started."""

    def __init__(self, flags: PlayRequest) -> None:
        host = flags.host or "127.0.0.1"
        listener = _listen(host, DEFAULT_PORT if flags.port is None else flags.port)
        bound, self.port = listener.getsockname()[:2]
        names = _get_host_names(host, bound)
        self.guard = Guard(names)
        self.shared_at = None if ipaddress.ip_address(bound).is_loopback else _format_url(names[0], self.port)
        try:
            self.roster = Roster(flags, invites=self.shared_at is not None)
        except BaseException:
            listener.close()
            raise
        self.address = _format_url({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound, bound), self.port)
        if self.address == self.shared_at:
            self.address = self.host_url
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # A page's first requests always queue.
        self.app = make_app(flags, self.roster, self.guard, self.shared_at)
        served = waitress.create_server(
            self.app,
            sockets=[listener],
            threads=8,
            max_request_body_size=8 * MAX_REQUEST_BYTES,
            max_request_header_size=8 * MAX_REQUEST_BYTES,
        )
        self.thread = threading.Thread(target=served.run, daemon=True)

    @property
    def host_url(self) -> str:
        return f"{self.shared_at}#host={self.guard.host_key}"


def serve(flags: PlayRequest) -> None:
    server = Server(flags)
    art.build_style_sheet()
    # Games are not stored, and a KeyboardInterrupt inside the kernels' compiler is lost, or leaves a traceback.
    signal.signal(signal.SIGINT, lambda *_: os._exit(0))
    with server.roster.loading:  # The start screen is served at once, and a game with an agent waits.
        server.thread.start()
        print(server.address, *_format_instructions(server), sep="\n", flush=True)
        if not flags.no_browser and _has_browser():
            threading.Thread(target=webbrowser.open, args=[server.address], daemon=True).start()
        _warm_up(server.roster)
    while server.thread.is_alive():
        server.thread.join(1)  # On Windows, Ctrl+C cannot end a wait that has no limit.


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # TypeError: a name that cannot be encoded
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise UserError(f"Port {port} is in use. Choose another with --port, or give --port 0 for any.") from None
        cause = getattr(error, "strerror", None) or str(error)
        raise UserError(f"Cannot listen on {host}, port {port}: {cause.partition(' (while')[0]}.") from None


def _get_host_names(host: str, bound: str) -> list[str]:
    """Return this machine's addresses and host names, the most likely to be reachable first."""
    if not ipaddress.ip_address(bound).is_unspecified:
        return [bound, host]
    family, links = socket.AF_INET6 if ":" in bound else socket.AF_INET, psutil.net_if_stats()
    interfaces = [entry for name, entry in psutil.net_if_addrs().items() if name in links and links[name].isup]
    addresses = [ipaddress.ip_address(entry.address) for nic in interfaces for entry in nic if entry.family == family]
    reachable = [str(entry) for entry in addresses if not (entry.is_loopback or entry.is_link_local)]
    # Containers' and virtual machines' bridges mostly take 172.x, and homes 192.168.x.
    reachable.sort(key=lambda address: address.startswith("172.") - address.startswith("192.168."))
    return [*reachable, socket.gethostname(), f"{socket.gethostname().partition('.')[0]}.local"]


def _format_url(name: str, port: int) -> str:
    return f"http://[{name}]:{port}/" if ":" in name else f"http://{name}:{port}/"


def _format_instructions(server: Server) -> list[str]:
    if server.shared_at:
        elsewhere = f"To start games from another device, open {server.host_url}"
    else:
        elsewhere = f"From another machine, first run there: ssh -L {server.port}:127.0.0.1:{server.port} THIS_MACHINE"
    return ["Open that address to play Labyrinth. Ctrl+C stops the server, and ends its games.", elsewhere]


def _has_browser() -> bool:
    """Without a display, Python would start a text browser in this terminal."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))


def _warm_up(roster: Roster) -> None:
    """Load the agent and the kernels while the start screen is being read, so that no first move is slow."""
    for ids in (list(BUILT_IN), [SHIPPED, HERE]):
        game = roster.new_game(5, ids, lookahead=True, seed=0, cards=None)
        while game.mover not in game.people and len(game.turns) < len(ids):
            game.play(game.select_computer_turn())
        messages.serialize_state(Room(game, []).host, since=0)
    messages.serialize_advice(game, roster.create_adviser([]))
    gc.freeze()  # A garbage collection over torch's objects would delay a move.
