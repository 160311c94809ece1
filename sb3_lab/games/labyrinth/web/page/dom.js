// Making elements. Strings only ever become text nodes, so a run's name cannot become markup.

export const byId = (id) => document.getElementById(id);

export function make(tag, className = "", ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children.filter(Boolean));
  return element;
}

export function button(className, onclick, ...children) {
  return Object.assign(make("button", className, ...children), { type: "button", onclick });
}

export function show(id, visible) {
  byId(id).hidden = !visible;
  return byId(id);
}

export const sprite = (name, ...children) => make("i", `sprite ${name}`, ...children);

// Pawns and homes carry their colour's initial, for those who cannot tell the colours apart.
const initial = (seat) => make("b", "initial", "RBGY"[seat]);
export const pawn = (seat) => sprite(`pawn pawn-${seat}`, initial(seat));
export const home = (seat) => sprite(`home home-${seat} seat-${seat}`, initial(seat));
