// One screen's view of a game. A single loop talks to the server, so answers are shown in order.

import { ask, askWithRetry, Refusal } from "./api.js";
import { afterWalk, Board } from "./board.js";
import { connectControls } from "./controls.js";
import { byId, show } from "./dom.js";
import { openNotice } from "./lobby.js";
import { aimAt, picture } from "./marks.js";
import * as panel from "./panel.js";
import { loadGame, saveGame } from "./storage.js";
import { possibleTurn, prompt } from "./words.js";

const MILLISECONDS = { watchedMove: 700, advisedMove: 2500, awaitingOthers: 400, idle: 1500, answer: 30_000 };
const FASTEST = 8;

export class Game {
  state = null; // as the server last sent it
  turns = [];
  move = null; // waiting to be sent, or on its way
  ui = { rotation: 0, aimed: null, cursor: null, wantsAdvice: false, paused: false, speed: 1 };

  constructor(key) {
    this.key = key;
  }

  async run() {
    let refusal = null;
    for (;;) {
      const { move } = this;
      const path = `game${move ? `/${move.name}` : ""}?round=${this.state?.round}&turns=${this.turns.length}`;
      const answer = await ask(path, this.key, move?.body, MILLISECONDS.answer).catch((error) => error);
      const hasFailed = answer instanceof Error;
      const isStale = answer.status === 409;
      const isOffline = hasFailed && !(answer instanceof Refusal);
      show("offline", isOffline);
      if (answer.status === 404) return openNotice("This game has ended", answer.message, true);
      if (answer.status === 410) return openNotice("Your seat has moved", answer.message, true);
      if (!hasFailed) await this.present(answer);
      // No fault: another page asked the computer to move first, or the move was played and its response lost.
      else if (!isOffline && !(isStale && (move.name === "advance" || move.isRetry))) refusal = answer.message;
      // A stale move is explained once the page has caught up, which would wipe the words away.
      if (refusal && !isStale && !isOffline) {
        this.refuse(refusal);
        refusal = null;
      }
      if (move && isOffline) move.isRetry = true;
      else if (move) this.move = null;
      if (this.move?.isRetry || !(this.move || isStale)) await this.rest(hasFailed ? MILLISECONDS.idle : this.restingTime());
    }
  }

  /** Until there is a move to send, or it is time to look for other people's. */
  async rest(milliseconds) {
    byId("game").ariaBusy = this.isAdvancing || this.isBusy;
    await new Promise((resolve) => {
      this.wake = resolve;
      setTimeout(resolve, milliseconds);
    });
    if (this.isAdvancing) this.send("advance");
  }

  get isAdvancing() {
    return this.state?.phase === "computer" && !this.ui.paused;
  }

  restingTime() {
    if (this.isAdvancing && !panel.isWatching(this.state)) return 0;
    if (this.isAdvancing) return MILLISECONDS[this.ui.wantsAdvice ? "advisedMove" : "watchedMove"] / this.ui.speed;
    const hasOthers = this.state.seats.some((seat) => seat.isPerson && !seat.isHere);
    return hasOthers ? MILLISECONDS.awaitingOthers : MILLISECONDS.idle;
  }

  /** The step is that of what the player saw, so the server refuses a move that came too late. */
  send(name, details = {}) {
    if (this.isBusy) return;
    this.move = { name, body: { step: this.state.step, ...details } };
    byId("game").ariaBusy = true;
    this.wake?.();
  }

  get isBusy() {
    return Boolean(this.move || this.isAnimating);
  }

  async present(next) {
    const last = this.state;
    if (last?.step === next.step && JSON.stringify(last.seats) === JSON.stringify(next.seats)) return;
    if (!last) this.open(next);
    if (last?.round === next.round && last.step !== next.step) {
      this.isAnimating = byId("game").ariaBusy = true;
      await this.animate(last, next).finally(() => (this.isAnimating = false));
    }
    const isNewTurn = last?.round !== next.round || next.turns.length > 0;
    this.turns.splice(next.since, Infinity, ...next.turns);
    this.state = next;
    if (last?.step !== next.step) this.begin(isNewTurn);
    if (!last) this.restoreView();
    panel.drawSeats(next);
    panel.drawInvitations(next);
    panel.drawGuests(next, (seat) => this.send("reinvite", { seat }));
    panel.drawMoves(next, this.turns);
    this.draw();
    if (last?.step === next.step) return;
    this.moveFocus();
    if (this.ui.wantsAdvice) await this.fetchAdvice();
  }

  get turnId() {
    return `${this.state.round}:${this.turns.length}`;
  }

  /** Store what the server does not know, for a reload. */
  saveView() {
    const { paused, speed, rotation, wantsAdvice, review } = this.ui;
    saveGame(this.key, { paused, speed, rotation, wantsAdvice, isReviewing: Boolean(review), turnId: this.turnId });
  }

  restoreView() {
    const { ui, state } = this;
    const view = loadGame(this.key)?.view;
    if (!view) return;
    const isSameTurn = view.turnId === this.turnId;
    ui.paused = view.paused;
    ui.speed = this.board.speed = view.speed;
    ui.wantsAdvice = view.wantsAdvice && (panel.isWatching(state) || (isSameTurn && this.isMoving));
    if (isSameTurn && !state.pushed) ui.rotation = view.rotation;
    if (isSameTurn && view.isReviewing) this.toggleReview();
  }

  open(state) {
    this.board = new Board(byId("board"), state, {
      push: (insertion) => this.push(this.ui.rotation, insertion),
      aim: (insertion, left) => this.aim(insertion, left),
      walk: (cell) => this.isMoving && this.send("walk", { cell }),
      point: (cell) => this.point(cell),
    });
    connectControls(this);
    show("game", true);
    show("new-game", state.isHost);
  }

  async animate(last, next) {
    const { board } = this;
    if (!next.turns.length) {
      if (last.pushed?.insertion === next.pushed?.insertion) return;
      if (last.pushed) await board.slide(last.pushed, last.card, true);
      if (next.pushed) await board.slide(next.pushed, next.card);
    }
    if (!next.turns.every((turn) => turn.shifted)) return; // too many to replay
    let before = last.board;
    for (const [place, turn] of next.turns.entries()) {
      if (place > 0 || last.pushed?.insertion !== turn.insertion) {
        await board.aim(before, turn, last.card);
        await board.slide(turn, last.card);
      }
      await board.walk(turn, last.card);
      before = afterWalk(turn);
    }
  }

  /** Forget the choices that belonged to the step before. */
  begin(isNewTurn) {
    const { ui, state } = this;
    if (isNewTurn) Object.assign(ui, { rotation: 0, advice: null, review: null, studied: null });
    if (isNewTurn && !panel.isWatching(state)) ui.wantsAdvice = false;
    if (ui.advice) ui.advice.walks = {};
    if (state.pushed) ui.rotation = state.pushed.rotation;
    ui.cursor = state.pushed ? state.pushed.shifted.pawns[state.mover] : null;
    ui.aimed = null;
    if (!ui.wantsAdvice || state.phase === "over") panel.drawAdvice(state, null);
    if (isNewTurn) panel.drawReview(state, null);
  }

  draw() {
    const { state, ui, turns } = this;
    this.saveView();
    if (this.isAnimating) return;
    this.board.draw(...picture(state, turns, ui));
    panel.drawHand(state, ui);
    if (ui.studied) panel.say(ui.studied.headline, `${possibleTurn(state, ui.studied.turn)}.`);
    else panel.say(...prompt(state, turns, aimAt(state, ui.rotation, ui.aimed), ui.paused));
    byId("game").dataset.phase = state.phase;
    document.title = this.isMoving ? "Your turn · Labyrinth" : "Labyrinth";
  }

  moveFocus() {
    // Whoever presses Enter on these again does not mean to end the turn.
    if (this.state.pushed && document.activeElement.matches("#rotate, #ask")) return;
    const due = { walk: this.board.cells[this.ui.cursor], handover: byId("show-card"), over: byId("open-review") };
    if (due[this.state.phase]) due[this.state.phase].focus({ preventScroll: true });
    else if (byId("board").contains(document.activeElement)) document.activeElement.blur();
  }

  refuse(reason) {
    panel.say(byId("headline").textContent, reason, true);
  }

  get isMoving() {
    return ["shift", "walk"].includes(this.state.phase);
  }

  push(rotation, insertion) {
    const { pushed } = this.state;
    if (this.isMoving && !(pushed?.rotation === rotation && pushed.insertion === insertion)) {
      this.send("push", { rotation, insertion });
    }
  }

  /** After a push, this turns the tile where it lies. */
  rotate() {
    const rotation = (this.ui.rotation + 1) % 4;
    if (this.state.pushed) return this.push(rotation, this.state.pushed.insertion);
    this.ui.rotation = rotation;
    this.draw();
  }

  /** `left` is the arrow that the pointer or the focus has left, when there is no new one. */
  aim(insertion, left) {
    if (this.state.phase !== "shift" || this.isBusy || (insertion === null && left !== this.ui.aimed)) return;
    if (insertion === this.ui.aimed) return;
    this.ui.aimed = insertion;
    this.draw();
  }

  aimNext(step) {
    const order = this.board.clockwise().filter((insertion) => insertion !== this.state.board.barred);
    const place = order.indexOf(this.ui.aimed);
    const insertion = order.at(place < 0 ? Math.min(step, 0) : (place + step) % order.length);
    this.board.gates[insertion].focus({ preventScroll: true });
    this.aim(insertion);
  }

  point(cell) {
    if (!this.state.pushed?.walks[cell] || this.isBusy) return;
    this.ui.cursor = cell;
    this.draw();
    this.board.cells[cell].focus({ preventScroll: true });
  }

  moveCursor(direction) {
    this.point(this.state.pushed.walks[this.ui.cursor].next[direction]);
  }

  toggleAdvice() {
    Object.assign(this.ui, { wantsAdvice: !this.ui.wantsAdvice, advice: null, aimed: null });
    panel.drawAdvice(this.state, null);
    this.draw();
    if (this.ui.wantsAdvice) this.fetchAdvice();
  }

  async fetchAdvice() {
    const { ui } = this;
    if (this.state.phase === "over") return;
    const advice = await askWithRetry("game/advice", this.key).catch((error) => this.refuse(error.message));
    if (advice?.step !== this.state.step || !ui.wantsAdvice) return;
    ui.advice = advice;
    const [best] = Object.keys(advice.walks).sort((a, b) => advice.walks[b] - advice.walks[a]);
    if (best) ui.cursor = Number(best);
    panel.drawAdvice(this.state, advice, (place) => this.tryAdvised(place));
    this.draw();
    this.moveFocus();
  }

  tryAdvised(place) {
    const move = this.ui.advice?.moves[place];
    if (move) this.push(move.rotation, move.insertion);
    if (move) byId("board").scrollIntoView({ block: "nearest" });
  }

  async toggleReview() {
    const { ui } = this;
    const fetched = () => askWithRetry("game/review", this.key).catch((error) => this.refuse(error.message));
    const review = ui.review ? null : await fetched();
    if (review === undefined || this.state.phase !== "over") return;
    Object.assign(ui, { review, studied: null });
    this.draw();
    panel.drawReview(this.state, review, (studied) => {
      ui.studied = studied;
      this.draw();
      byId("board").scrollIntoView({ block: "nearest" });
    });
  }

  togglePause() {
    this.ui.paused = !this.ui.paused;
    panel.drawHand(this.state, this.ui);
    this.draw();
    this.wake?.();
  }

  changeSpeed() {
    this.board.speed = this.ui.speed = this.ui.speed === FASTEST ? 1 : 2 * this.ui.speed;
    this.saveView();
    panel.drawHand(this.state, this.ui);
  }
}
