// The buttons and keys of a game.

import { byId } from "./dom.js";

const DIRECTIONS = ["ArrowUp", "ArrowRight", "ArrowDown", "ArrowLeft"]; // as the server orders a cell's neighbours
const BUTTONS_BY_KEY = { r: "rotate", backspace: "take-back", h: "ask", p: "pause", m: "next", "?": "open-help" };
const ACTIVATION_KEYS = ["Enter", " "];
const DOUBLE_PRESS_INTERVAL = 600; // milliseconds

let lastActivation = null; // of Enter or Space, if no other input has followed: {time, isConfirming}

export function connectControls(game) {
  const actions = {
    "show-card": () => game.send("show-card"),
    "take-back": () => game.send("take-back"),
    rematch: () => game.send("rematch"),
    next: () => game.send("advance"),
    rotate: () => game.rotate(),
    spare: () => game.rotate(),
    ask: () => game.toggleAdvice(),
    pause: () => game.togglePause(),
    speed: () => game.changeSpeed(),
    "open-review": () => game.toggleReview(),
  };
  for (const [id, action] of Object.entries(actions)) byId(id).onclick = action;
  byId("board").oncontextmenu = (event) => {
    event.preventDefault();
    byId("rotate").click();
  };
  addEventListener("pointerdown", () => (lastActivation = null));
  addEventListener("keydown", (event) => {
    const isElsewhere = byId("help").open || event.target.matches("input, #moves");
    if (!(isElsewhere || event.ctrlKey || event.metaKey || event.altKey) && handle(game, event)) event.preventDefault();
  });
}

/**
 * The focus follows the game, so a second Enter or Space lands on another control. It must not end the turn without a
 * confirmation, nor show the next player's card at once.
 */
function isAccidental(game, { key, target, repeat }) {
  const previous = lastActivation;
  lastActivation = ACTIVATION_KEYS.includes(key) ? { time: Date.now(), isConfirming: false } : null;
  if (!lastActivation || !previous) return false;
  const isQuick = repeat || lastActivation.time - previous.time < DOUBLE_PRESS_INTERVAL;
  if (target.matches("#show-card")) return isQuick;
  if (game.state.phase !== "walk" || !target.matches(".cell, body")) return repeat;
  if (previous.isConfirming && !isQuick) return false;
  lastActivation.isConfirming = true;
  game.refuse("Arrow keys choose a tile. Press Enter again to end your turn here.");
  return true;
}

function handle(game, event) {
  const { key, target } = event;
  const { phase, pushed, mover } = game.state;
  const shortcut = byId(BUTTONS_BY_KEY[key.toLowerCase()]);
  if (isAccidental(game, event)) return true;
  if (DIRECTIONS.includes(key) && phase === "shift") game.aimNext(["ArrowRight", "ArrowDown"].includes(key) ? 1 : -1);
  else if (DIRECTIONS.includes(key) && phase === "walk") game.moveCursor(DIRECTIONS.indexOf(key));
  else if (key === "Enter" && phase === "walk" && target === document.body) game.send("walk", { cell: game.ui.cursor });
  else if (key.toLowerCase() === "s" && phase === "walk") game.send("walk", { cell: pushed.shifted.pawns[mover] });
  else if (/^[1-3]$/.test(key)) game.tryAdvised(Number(key) - 1);
  else if (shortcut && !shortcut.closest("[hidden]")) shortcut.click();
  else return false;
  return true;
}
