// Draws a board that the server sent, and animates what happened on it. It knows no rule.

import { button, home, make, pawn, sprite } from "./dom.js";

const INWARDS = [
  [0, 1],
  [-1, 0],
  [0, -1],
  [1, 0],
]; // (x, y) of a push from the top, right, bottom and left
const SIDES = ["north", "east", "south", "west"];
const MILLISECONDS = { aim: 550, slide: 420, stride: 130, longestWalk: 1300, find: 650 };
const prefersStill = matchMedia("(prefers-reduced-motion: reduce)");

export function targetCell(board, card) {
  if (!card) return null;
  if (card.treasure === null) return board.homes[card.seat];
  const cell = Object.keys(board.treasures).find((each) => board.treasures[each][0] === card.treasure);
  return cell === undefined ? null : Number(cell);
}

/** The tile in a cell with what is printed on it. `shape` shows it turned. */
export function tileOf(board, cell, card, shape = board.tiles[cell]) {
  const size = Math.sqrt(board.tiles.length - 1);
  const isFixed = Math.floor(cell / size) % 2 === 0 && (cell % size) % 2 === 0;
  const treasure = board.treasures[cell];
  return sprite(
    `tile ${isFixed ? "fixed" : "tile"}-${shape}`,
    cell === targetCell(board, card) && sprite(`ring ring-${card.seat}`),
    board.homes.includes(cell) && home(board.homes.indexOf(cell)),
    treasure && sprite(`treasure treasure-${treasure[0]}`),
  );
}

export function afterWalk({ shifted, seat, route, found }) {
  const treasures = Object.entries(shifted.treasures).filter(([, [number]]) => number !== found?.[0]);
  return { ...shifted, pawns: shifted.pawns.with(seat, route.at(-1)), treasures: Object.fromEntries(treasures) };
}

export class Board {
  /** `on` has what to call: push(insertion), aim(insertion or null), walk(cell) and point(cell). */
  constructor(root, { size, arrows, seats }, on) {
    Object.assign(this, { size, arrows, seats, speed: 1 });
    root.style.setProperty("--size", size);
    root.classList.toggle("crowded", size > 7);
    this.layers = Object.fromEntries(["tiles", "marks", "pawns", "tags"].map((name) => [name, make("div", name)]));
    this.cells = Array.from({ length: size * size }, (_, cell) => {
      const element = this.place(
        button("cell", () => on.walk(cell)),
        cell,
      );
      element.onpointerenter = (event) => event.pointerType === "mouse" && on.point(cell);
      element.dataset.cell = cell;
      return element;
    });
    this.gates = arrows.map(({ side, line, name }, insertion) => {
      const element = this.place(
        button(`gate side-${side}`, () => on.push(insertion)),
        line[0],
      );
      element.onpointerenter = (event) => event.pointerType === "mouse" && on.aim(insertion);
      element.onfocus = () => element.matches(":focus-visible") && on.aim(insertion);
      element.onpointerleave = element.onblur = () => on.aim(null, insertion);
      element.dataset.insertion = insertion;
      return Object.assign(element, { ariaLabel: `Push ${name}` });
    });
    this.banner = make("div", "banner");
    const { tiles, marks, pawns, tags } = this.layers;
    const maze = make("div", "maze", make("div", "window", tiles, marks, pawns), ...this.gates, ...this.cells, tags);
    root.replaceChildren(maze, this.banner);
  }

  /** Insertions in the order in which they stand round the board. */
  clockwise() {
    const along = (side) => this.arrows.flatMap((arrow, insertion) => (arrow.side === side ? [insertion] : []));
    return [...along(0), ...along(1), ...along(2).reverse(), ...along(3).reverse()];
  }

  /**
   * marks.card: whose target is ringed.       marks.barred: the arrow to cross out, if not the board's own.
   * marks.lit, marks.dotted: cells in reach.  marks.cursor: the lit cell that is chosen.
   * marks.line: {insertion, seat, nudged}.    marks.trail: {seat, route}.
   * marks.gates: by insertion, {tile, beside}. marks.tags: by cell, an element.
   * marks.canPush, marks.banner.
   */
  draw(board, marks = {}) {
    this.tiles = this.cells.map((_, cell) => this.place(tileOf(board, cell, marks.card), cell));
    this.pawns = board.pawns.map((cell, seat) => this.pawnAt(board, cell, seat));
    this.tiles.forEach((tile, cell) => {
      tile.classList.toggle("dim", marks.lit?.includes(cell) === false);
      tile.classList.toggle("reached", (marks.lit ?? marks.dotted ?? []).includes(cell));
      tile.classList.toggle("occupied", board.pawns.includes(cell));
    });
    this.layers.tiles.replaceChildren(...this.tiles);
    this.layers.pawns.replaceChildren(...this.pawns);
    this.layers.marks.replaceChildren(...this.outline(marks.line), ...this.trail(marks.trail));
    const tags = Object.entries(marks.tags ?? {}).map(([cell, tag]) => this.place(make("i", "tags-of", tag), cell));
    this.layers.tags.replaceChildren(...tags);
    if (marks.line?.nudged) this.nudge(board, marks.line.insertion);
    this.drawButtons(board, marks);
    this.banner.hidden = !marks.banner;
    this.banner.classList.toggle("below", this.arrows[marks.line?.insertion]?.side === 0);
    this.banner.replaceChildren(...(marks.banner ?? []));
  }

  drawButtons(board, marks) {
    this.cells.forEach((element, cell) => {
      element.classList.toggle("lit", marks.lit?.includes(cell) ?? false);
      element.classList.toggle("cursor", cell === marks.cursor);
      element.tabIndex = cell === marks.cursor ? 0 : -1;
      element.ariaLabel = this.describe(board, cell, marks);
    });
    this.gates.forEach((element, insertion) => {
      const { tile, beside } = marks.gates?.[insertion] ?? {};
      const isBarred = insertion === (marks.barred ?? board.barred);
      const arrow = sprite(`arrow ${isBarred ? "barred" : "arrow"}-${this.arrows[insertion].side}`);
      element.replaceChildren(arrow, ...[tile, beside && make("span", "beside", beside)].filter(Boolean));
      element.ariaDisabled = isBarred || !marks.canPush;
      element.tabIndex = isBarred || !marks.canPush ? -1 : 0;
      element.classList.toggle("barred", isBarred);
    });
  }

  describe(board, cell, marks) {
    return [
      `Row ${Math.floor(cell / this.size) + 1}, column ${(cell % this.size) + 1}`,
      `open ${SIDES.filter((_, side) => (board.tiles[cell] >> side) & 1).join(" and ")}`,
      board.treasures[cell]?.[1],
      cell === targetCell(board, marks.card) && "the target",
      ...board.pawns.map((at, seat) => at === cell && `${this.seats[seat].name}'s pawn`),
      marks.lit?.includes(cell) && "in reach",
    ]
      .filter(Boolean)
      .join(", ");
  }

  place(element, cell) {
    element.classList.add("placed");
    element.style.setProperty("--x", cell % this.size);
    element.style.setProperty("--y", Math.floor(cell / this.size));
    return element;
  }

  pawnAt(board, cell, seat) {
    const sharing = board.pawns.flatMap((at, other) => (at === cell ? [other] : []));
    const element = this.place(make("i", "standing", pawn(seat)), cell);
    element.style.setProperty("--aside", (sharing.indexOf(seat) - (sharing.length - 1) / 2) / sharing.length);
    return element;
  }

  outline(line) {
    if (!line) return [];
    const { side, line: cells } = this.arrows[line.insertion];
    return [this.place(make("i", `line ${side % 2 ? "row" : "column"} seat-${line.seat}`), Math.min(...cells))];
  }

  trail(trail) {
    if (!trail || trail.route.length < 2) return [];
    const drawn = (tag, attributes) => {
      const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
      Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
      return element;
    };
    const centres = trail.route.map((cell) => [(cell % this.size) + 0.5, Math.floor(cell / this.size) + 0.5]);
    const picture = drawn("svg", { viewBox: `0 0 ${this.size} ${this.size}`, class: `trail seat-${trail.seat}` });
    const start = drawn("circle", { cx: centres[0][0], cy: centres[0][1], r: 0.09 });
    picture.append(drawn("polyline", { points: centres.join(" ") }), start);
    return [picture];
  }

  /** The elements that ride on a line. */
  riders(board, insertion) {
    const { line } = this.arrows[insertion];
    return [
      ...line.map((cell) => this.tiles[cell]),
      ...this.pawns.filter((_, seat) => line.includes(board.pawns[seat])),
    ];
  }

  along(insertion, tiles) {
    return INWARDS[this.arrows[insertion].side].map((step) => `${step * tiles * 100}%`).join(" ");
  }

  nudge(board, insertion) {
    for (const rider of this.riders(board, insertion)) rider.style.translate = this.along(insertion, 0.16);
  }

  async animate(elements, frames, milliseconds, easing = "linear") {
    const duration = milliseconds / this.speed;
    await Promise.allSettled(elements.map((each) => each.animate(frames, { duration, easing, fill: "both" }).finished));
  }

  get isStill() {
    return prefersStill.matches || document.hidden;
  }

  /** Hold the spare at its arrow for a moment, so that the eye is there when the line moves. */
  async aim(board, turn, card) {
    if (this.isStill) return;
    const tile = tileOf(turn.shifted, this.arrows[turn.insertion].line[0], card);
    this.draw(board, { card, line: turn, gates: { [turn.insertion]: { tile } } });
    await this.animate([tile], { scale: [0.3, 1, 1, 1] }, MILLISECONDS.aim, "ease-out");
  }

  async slide({ shifted, insertion }, card, backwards = false) {
    if (this.isStill) return;
    this.draw(shifted, { card, barred: -1 });
    const { line, side } = this.arrows[insertion];
    const dropped = this.place(tileOf(shifted, this.size ** 2, card), line.at(-1));
    dropped.style.transform = `translate(${INWARDS[side].map((step) => `${step * 100}%`)})`;
    this.layers.tiles.append(dropped);
    const translate = [this.along(insertion, -1), "0% 0%"];
    const riders = [...this.riders(shifted, insertion), dropped];
    if (backwards)
      await this.animate(riders, { translate: translate.reverse() }, MILLISECONDS.slide / 2, "ease-in-out");
    else await this.animate(riders, { translate }, MILLISECONDS.slide, "ease-in-out");
  }

  async walk(turn, card) {
    if (this.isStill) return;
    const { route, seat, found, shifted } = turn;
    this.draw(shifted, { card, trail: turn });
    const offset = (cell) => [cell % this.size, Math.floor(cell / this.size)];
    const [x, y] = offset(route[0]);
    const translate = route.map(offset).map(([toX, toY]) => `${(toX - x) * 100}% ${(toY - y) * 100}%`);
    const duration = Math.min((route.length - 1) * MILLISECONDS.stride, MILLISECONDS.longestWalk);
    if (duration) await this.animate([this.pawns[seat]], { translate }, duration);
    if (!found) return;
    this.draw(afterWalk(turn), { trail: turn });
    const prize = this.place(sprite(`treasure-${found[0]}`), route.at(-1));
    this.layers.tags.append(prize);
    await this.animate([prize], { scale: [0.5, 1.5, 1.7], opacity: [1, 1, 0] }, MILLISECONDS.find, "ease-out");
  }
}
