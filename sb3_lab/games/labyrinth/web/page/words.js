// What the page says.

import { targetCell } from "./board.js";

export const counted = (count, thing) => `${count} ${thing}${count === 1 ? "" : "s"}`;
export const valued = (value) => `${value < 0 ? "−" : "+"}${Math.abs(value).toFixed(2)}`;
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);

/** The one person at this screen is "you". */
export const isYou = (state, seat) => state.seats.every((each, other) => each.isHere === (other === seat));
export const nameOf = (state, seat) => (isYou(state, seat) ? "You" : state.seats[seat].name);

export function progress(state, seat) {
  const cards = state.board.cardsLeft[seat];
  if (seat === state.winner) return "Winner";
  if (state.seats[seat].isAwaited) return state.seats[seat].isReinvited ? "Invited again" : "Not here yet";
  return cards ? `${counted(cards, "card")} left` : "Heading home";
}

export function formatSummary({ size, seats, turnCount, phase }, openedAt) {
  const players = seats.map(({ label, isHere, isPerson }) => (isHere ? "you" : isPerson ? "another person" : label));
  const time = new Date(openedAt).toLocaleTimeString([], { timeStyle: "short" });
  const status = ["shift", "walk", "handover"].includes(phase) ? ", your turn" : "";
  return `${size}×${size}: ${players.join(", ")}. Started ${time}, ${counted(turnCount, "move")}${status}`;
}

export function formatRematchRequest({ seats }) {
  if (seats.some((seat) => seat.wantsRematch && seat.isHere)) return "The rematch starts once everybody has agreed.";
  const names = seats.filter((seat) => seat.wantsRematch).map((seat) => seat.name);
  return names.length ? `${names.join(" and ")} would like a rematch.` : "";
}

export function pastTurn(state, turn, wins) {
  const [name, steps] = [nameOf(state, turn.seat), turn.route.length - 1];
  if (steps < 0) return `${name} lost the turn to an illegal move`;
  const walk = steps ? `walked ${counted(steps, "tile")}` : "stayed";
  const result = wins ? "got home" : turn.found ? `found the ${turn.found[1]}` : walk;
  return `${name} pushed ${state.arrows[turn.insertion].name} and ${result}`;
}

export function possibleTurn(state, turn) {
  const steps = turn.route.length - 1;
  const walk = steps ? `walk ${counted(steps, "tile")}` : "stay";
  return `${capitalised(state.arrows[turn.insertion].name)}, ${turn.found ? `take the ${turn.found[1]}` : walk}`;
}

const goal = (card) => (card.treasure === null ? "your home" : `the ${card.name}`);

function shiftPrompt(state, aim) {
  const whose = isYou(state, state.mover) ? "Your turn" : `${state.seats[state.mover].name}'s turn`;
  const headline = `${whose}: shift the maze`;
  if (aim) {
    const reach = aim.reachesTarget ? `${goal(state.card)}!` : "the dotted tiles.";
    return [headline, `Push ${state.arrows[aim.insertion].name}, and you can reach ${reach}`];
  }
  if (targetCell(state.board, state.card) === state.size ** 2) {
    return [headline, `${capitalised(goal(state.card))} is on the spare tile. Push it in at a gold arrow.`];
  }
  if (targetCell(state.board, state.card) === state.board.pawns[state.mover]) {
    return [headline, `You are on ${goal(state.card)}, but it counts only when you end a turn on it. Push, then stay.`];
  }
  return [headline, `Push the spare tile in at a gold arrow, to open a way to the ringed tile.`];
}

function walkPrompt({ pushed, card, size, mover }) {
  const target = targetCell(pushed.shifted, card);
  if (target === pushed.shifted.pawns[mover]) {
    return [`You are on ${goal(card)}!`, "It counts when you end your turn there: choose your pawn to stay."];
  }
  if (target in pushed.walks) return [`You can reach ${goal(card)}!`, "Choose the ringed tile to walk there."];
  if (target === size ** 2) {
    return ["Now walk, or stay", "This pushes your treasure off the board. End on a lit tile, or try another arrow."];
  }
  if (Object.keys(pushed.walks).length === 1) {
    return ["You are walled in", "Choose your pawn to stay there, or try another arrow."];
  }
  return ["Now walk, or stay", "No way leads to the ringed tile yet. End on a lit tile, or try another arrow."];
}

export function outcome(state) {
  if (state.winner === null) return "A draw";
  return isYou(state, state.winner) ? "You win!" : `${state.seats[state.winner].name} wins!`;
}

function endingPrompt(state, turns) {
  if (state.winner === null) return [outcome(state), `Nobody got home in ${counted(turns.length, "move")}.`];
  const taken = counted(turns.filter((turn) => turn.seat === state.winner).length, "turn");
  const found = counted(state.cards, "treasure");
  return [outcome(state), `${nameOf(state, state.winner)} found ${found} and got home in ${taken}.`];
}

/** A headline, and a sentence that says what to do. */
export function prompt(state, turns, aim, paused) {
  const { name, isAwaited } = state.seats[state.mover];
  const last = turns.at(-1);
  const news = last?.found
    ? `${nameOf(state, last.seat)} found the ${last.found[1]}!`
    : last && `${pastTurn(state, last)}.`;
  switch (state.phase) {
    case "shift":
      return shiftPrompt(state, aim);
    case "walk":
      return walkPrompt(state);
    case "handover":
      return [`${name}'s turn`, "Cards are secret: the others look away now."];
    case "waiting":
      return [`Waiting for ${name}`, isAwaited ? `${name} has not opened their link yet.` : (news ?? "")];
    case "computer":
      return [paused ? `Paused: ${name} is next` : `${name} is playing`, news ?? ""];
    default:
      return endingPrompt(state, turns);
  }
}
