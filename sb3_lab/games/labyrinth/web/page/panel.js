// Everything beside the board.

import { tileOf } from "./board.js";
import { button, byId, home, make, pawn, show, sprite } from "./dom.js";
import { formatRematchRequest, isYou, nameOf, pastTurn, possibleTurn, progress, valued } from "./words.js";

const MOVES_LISTED = 400;

export const isWatching = (state) => !state.seats.some((seat) => seat.isPerson);

export function say(headline, detail, isRefusal = false) {
  // A screen reader repeats whatever is set, even to the same words.
  for (const [id, text] of Object.entries({ headline, detail })) {
    if (byId(id).textContent !== text) byId(id).textContent = text;
  }
  byId("detail").classList.toggle("error", isRefusal);
}

export function drawSeats(state) {
  const seats = state.seats.map(({ name, label }, seat) => {
    const isActive = seat === (state.phase === "over" ? state.winner : state.mover);
    const title = make("b", "", name, make("span", "faint", ` ${isYou(state, seat) ? "you" : label}`));
    const row = make("li", `seat-${seat}`, pawn(seat), title, make("small", "", progress(state, seat)));
    row.style.setProperty("--done", 1 - state.board.cardsLeft[seat] / state.cards);
    return Object.assign(row, { ariaCurrent: isActive, title: `${name}: ${label}` });
  });
  byId("seats").replaceChildren(...seats);
}

export function drawInvitations(state) {
  const links = state.seats.flatMap(({ name, invitation }, seat) => {
    if (!invitation) return [];
    const value = `${state.sharedAt ?? location.origin + location.pathname}#join=${invitation}`;
    const link = Object.assign(make("input"), { value, readOnly: true, ariaLabel: `The link for ${name}` });
    link.onfocus = () => link.select();
    const copy = button(
      "",
      () => {
        link.select();
        // navigator.clipboard is missing on plain HTTP, which is what other devices get.
        if (document.execCommand("copy")) copy.textContent = "Copied";
      },
      "Copy",
    );
    return [make("li", "", pawn(seat), link, copy)];
  });
  byId("links").replaceChildren(...links);
  show("invitations", links.length > 0);
  show("links-note", !state.sharedAt);
}

/** For the host: a button that issues a new link for each guest who has taken their seat. */
export function drawGuests(state, reinvite) {
  const rows = state.seats.flatMap(({ name, isPerson, isHere, isAwaited }, seat) => {
    if (!state.isHost || !isPerson || isHere || isAwaited) return [];
    return [make("li", "faint", `${name} changed browser?`, button("", () => reinvite(seat), `Invite ${name} again`))];
  });
  show("guests", rows.length > 0).replaceChildren(...rows);
}

export function drawMoves(state, turns) {
  const rows = turns
    .slice(-MOVES_LISTED)
    .reverse()
    .map((turn, age) => {
      const text = pastTurn(state, turn, age === 0 && state.winner !== null);
      const prize = turn.found && sprite(`treasure-${turn.found[0]}`);
      return make(
        "li",
        "",
        make("span", "faint", String(turns.length - age)),
        pawn(turn.seat),
        make("span", "", text),
        prize,
      );
    });
  byId("moves").replaceChildren(...(rows.length ? rows : [make("li", "faint none", "None yet")]));
}

export function drawHand(state, ui) {
  const { card, phase, pushed } = state;
  const face = card && [card.treasure === null ? home(card.seat) : sprite(`treasure-${card.treasure}`), card.name];
  byId("card").className = card ? `seat-${card.seat}` : "face-down";
  byId("card").replaceChildren(...(face ?? ["?"]));
  const owner = card && (isYou(state, card.seat) ? "Your" : `${state.seats[card.seat].name}'s`);
  byId("card-caption").textContent = card ? `${owner} card` : "Hidden";
  byId("spare").replaceChildren(tileOf(state.board, state.size ** 2, card, state.spares[ui.rotation]));
  byId("spare-caption").textContent = pushed ? "Pushed in" : "Spare tile";

  const [watches, moves] = [isWatching(state), phase === "shift" || phase === "walk"];
  const plays = phase !== "handover" && state.seats.some((seat) => seat.isHere);
  show("hand", phase !== "over");
  show("show-card", phase === "handover");
  show("rotate", plays).disabled = byId("spare").disabled = !moves;
  show("take-back", plays).disabled = !pushed;
  show("ask", plays || watches).disabled = !(moves || watches);
  byId("ask").ariaPressed = ui.wantsAdvice;
  show("pause", watches).firstChild.textContent = ui.paused ? "Play on" : "Pause";
  show("next", watches && ui.paused);
  show("speed", watches && !ui.paused).textContent = `Speed ×${ui.speed}`;

  const hasSeat = state.seats.some((seat) => seat.isHere);
  show("ending", phase === "over");
  show("rematch", hasSeat || watches).disabled = state.seats.some((seat) => seat.isHere && seat.wantsRematch);
  const request = formatRematchRequest(state);
  if (show("rematch-request", request).textContent !== request) byId("rematch-request").textContent = request;
  show("open-review", hasSeat).ariaPressed = Boolean(ui.review);
}

export function drawAdvice(state, advice, tryMove) {
  show("advice", Boolean(advice));
  if (!advice) return;
  byId("advice-title").textContent = `Best moves, says ${advice.adviser}`;
  const rows = advice.moves.map((move, place) => {
    const parts = [
      make("b", "rank", String(place + 1)),
      make("span", "", possibleTurn(state, move)),
      make("b", "", valued(move.value)),
    ];
    return make(
      "li",
      "",
      isWatching(state) ? make("div", "row", ...parts) : button("row", () => tryMove(place), ...parts),
    );
  });
  byId("advised").replaceChildren(...rows);
}

/** `study` is called with a move and the card that was held then. The first is studied at once. */
export function drawReview(state, review, study) {
  show("review", Boolean(review));
  if (!review) return;
  byId("review-note").textContent = review.mistakes.length
    ? `As estimated by ${review.adviser}, in treasures. Choose a move to see it on the board.`
    : `None: ${review.adviser} would have played no better.`;
  const rows = review.mistakes.map(({ number, loss, card, played, best }) => {
    const choice = (who, turn) => {
      const element = button(
        "row",
        () => {
          byId("mistakes")
            .querySelectorAll("button")
            .forEach((each) => (each.ariaPressed = each === element));
          study({
            turn,
            card,
            headline: `Move ${number + 1}: ${turn === best ? "the agent's choice" : "as it was played"}`,
          });
        },
        make("span", "faint who", who),
        make("span", "", possibleTurn(state, turn)),
        make("b", "", valued(turn.value)),
      );
      return element;
    };
    const title = make("h3", "", `Move ${number + 1}, seeking ${card.treasure === null ? "" : "the "}${card.name}`);
    title.append(make("span", "loss", valued(-loss)));
    return make("li", "", title, choice(nameOf(state, card.seat), played), choice("Agent", best));
  });
  byId("mistakes").replaceChildren(...rows);
  byId("mistakes").querySelector("button")?.click();
}
