"""How soon `play --web` is ready, and how fast it answers moves: ``python -m benchmarks.web``."""

import http.client
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from urllib.parse import urlsplit

import psutil

GAMES = 10


class Page:
    """Asks what the page asks, and times the answers."""

    def __init__(self, address):
        self.connection, self.key = http.client.HTTPConnection(urlsplit(address).netloc), ""
        self.seconds = defaultdict(list)

    def fetch(self, path, body=None):
        began = time.perf_counter()
        headers = {"Authorization": f"Bearer {self.key}"}
        self.connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        answer = self.connection.getresponse().read()
        self.seconds[path].append(time.perf_counter() - began)
        return answer

    def ask(self, path, **body):
        return json.loads(self.fetch(f"/api/{path}", body or None))

    def start(self, size):
        self.key = self.ask("games", size=size, seats=["human", "shipped"])["key"]

    def follow_the_advice(self):
        state = self.ask("game")
        while state["phase"] != "over":
            if state["phase"] == "computer":
                state = self.ask("game/advance", step=state["step"])
                continue
            best = self.ask("game/advice")["moves"][0]
            state = self.ask("game/push", step=state["step"], rotation=best["rotation"], insertion=best["insertion"])
            state = self.ask("game/walk", step=state["step"], cell=best["route"][-1])


def elapsed(server, began):
    return f"{time.perf_counter() - began:.1f} s ({sum(psutil.Process(server.pid).cpu_times()[:2]):.1f} s of CPU)"


def main():
    command = [sys.executable, "-m", "sb3_lab.play", "--web", "--port", "0", "--no-browser", "--seed", "0"]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            page = Page(server.stdout.readline().strip())
            for path in ("/", "/art.css", "/api/lobby"):
                page.fetch(path)
            print(f"The start screen is served after {elapsed(server, began)}.")
            page.start(7)
            print(f"A game against the shipped agent has begun after {elapsed(server, began)}.")
            for size in (7, 13):
                page.seconds.clear()
                for _ in range(GAMES):
                    page.start(size)
                    page.follow_the_advice()
                for what in ("push", "walk", "advance", "advice"):
                    times = [1000 * seconds for seconds in page.seconds[f"/api/game/{what}"]]
                    print(f"{size}x{size} {what}: median {statistics.median(times):.1f} ms, most {max(times):.1f} ms")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
