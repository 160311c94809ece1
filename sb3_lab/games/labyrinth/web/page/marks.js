// What to draw on the board in each phase: a board, and the marks that Board.draw takes.

import { afterWalk, targetCell, tileOf } from "./board.js";
import { make, pawn } from "./dom.js";
import { outcome, valued } from "./words.js";

/** Where the tile that a shift leaves in `cell` is now. The one that it pushes in is the spare. */
function beforeShift(state, insertion, cell) {
  const { line } = state.arrows[insertion];
  return line.includes(cell) ? (line[line.indexOf(cell) - 1] ?? state.size ** 2) : cell;
}

const spareTile = (state, rotation) => tileOf(state.board, state.size ** 2, state.card, state.spares[rotation]);

/** What pushing at an arrow would put in reach, or null if it cannot be pushed. */
export function aimAt(state, rotation, insertion) {
  const reach = insertion !== null && state.reach?.[rotation * state.arrows.length + insertion];
  if (!reach?.length) return null;
  const cells = reach.map((cell) => beforeShift(state, insertion, cell));
  return { insertion, rotation, cells, reachesTarget: cells.includes(targetCell(state.board, state.card)) };
}

/** The last move's line and walk, and a pawn by each arrow that the others have used since the mover's last turn. */
function lastMoves(state, turns) {
  const recent = turns.slice(-Math.max(state.seats.length - 1, 1)).filter((turn) => turn.route.length);
  const gates = Object.fromEntries(recent.map(({ insertion, seat }) => [insertion, { beside: pawn(seat) }]));
  return { gates, line: recent.at(-1), trail: recent.at(-1) };
}

function adviceMarks(state, advice) {
  const [gates, tags] = [{}, {}];
  advice.moves.forEach(({ insertion, rotation, route, value }, place) => {
    const rank = () => make("b", "rank", String(place + 1));
    gates[insertion] = { tile: spareTile(state, rotation), beside: make("span", "tag", rank(), valued(value)) };
    const cell = beforeShift(state, insertion, route.at(-1));
    if (cell < state.size ** 2) (tags[cell] ??= make("span", "tag")).append(rank());
  });
  return { gates, tags };
}

function walkMarks(state, { cursor, advice }) {
  const { insertion, walks } = state.pushed;
  const values = Object.entries(advice?.walks ?? {}).sort(([, a], [, b]) => b - a);
  const tags = values.map(([cell, value], place) => [
    cell,
    make("span", place ? "tag" : "tag best", !place && "★", valued(value)),
  ]);
  return {
    canPush: true,
    barred: state.board.barred,
    lit: Object.keys(walks).map(Number),
    cursor,
    trail: { seat: state.mover, route: walks[cursor].route },
    gates: { [insertion]: { beside: pawn(state.mover) } },
    tags: Object.fromEntries(tags),
  };
}

export function picture(state, turns, ui) {
  const { card } = state;
  if (ui.studied) {
    const { turn, card: then } = ui.studied;
    const gates = { [turn.insertion]: { beside: pawn(turn.seat) } };
    return [
      { ...afterWalk(turn), treasures: turn.shifted.treasures },
      { card: then, line: turn, trail: turn, gates },
    ];
  }
  if (state.pushed) return [state.pushed.shifted, { card, ...walkMarks(state, ui) }];
  const marks = { card, canPush: state.phase === "shift", ...lastMoves(state, turns) };
  const aim = aimAt(state, ui.rotation, ui.aimed);
  if (aim) {
    const gates = { ...marks.gates, [aim.insertion]: { tile: spareTile(state, aim.rotation) } };
    const line = { insertion: aim.insertion, nudged: true };
    return [
      state.board,
      { ...marks, gates, line, trail: null, dotted: aim.cells.filter((cell) => cell < state.size ** 2) },
    ];
  }
  if (ui.advice) return [state.board, { ...marks, line: null, trail: null, ...adviceMarks(state, ui.advice) }];
  if (state.phase === "over") marks.banner = [...(state.winner === null ? [] : [pawn(state.winner)]), outcome(state)];
  return [state.board, marks];
}
