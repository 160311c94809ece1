// The games that this browser has opened. Each has its own item, so tabs never overwrite one another's.

const PREFIX = "game:";

export const loadGame = (key) => JSON.parse(localStorage.getItem(PREFIX + key));
export const deleteGame = (key) => localStorage.removeItem(PREFIX + key);

export function saveGame(key, view) {
  localStorage.setItem(PREFIX + key, JSON.stringify({ openedAt: loadGame(key)?.openedAt ?? Date.now(), view }));
  sessionStorage.setItem("lastGame", key);
}

/** This tab's last game first, then the newest. */
export function listGames() {
  const keys = Object.keys(localStorage).flatMap((name) => (name.startsWith(PREFIX) ? [name.slice(PREFIX.length)] : []));
  const isLast = ({ key }) => key === sessionStorage.getItem("lastGame");
  return keys.map((key) => ({ key, ...loadGame(key) })).sort((a, b) => isLast(b) - isLast(a) || b.openedAt - a.openedAt);
}
