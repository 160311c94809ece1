// The screens before a game: setting one up, accepting an invitation, and notices.

import { askWithRetry } from "./api.js";
import { byId, home, make, pawn, show, sprite } from "./dom.js";
import { deleteGame, listGames } from "./storage.js";
import { counted, formatSummary } from "./words.js";

const QUICK_CARDS = 3;
const POSTER = [6, 10, 14, 10, 12, 5, 6, 9, 6, 13, 3, 11, 10, 9, 5];

function openLobby() {
  const pieces = {
    0: [home(0)],
    5: [pawn(0)],
    2: [sprite("treasure treasure-1")],
    6: [sprite("treasure treasure-2")],
    9: [sprite("ring ring-0"), sprite("treasure treasure-0")],
    11: [sprite("treasure treasure-7")],
    13: [pawn(1)],
  };
  const tiles = POSTER.map((tile, cell) => {
    const isFixed = cell % 2 === 0 && Math.floor(cell / 5) !== 1;
    return sprite(`tile ${isFixed ? "fixed" : "tile"}-${tile}`, ...(pieces[cell] ?? []));
  });
  byId("poster").replaceChildren(...tiles);
  show("game", false);
  show("lobby", true);
}

export function openNotice(title, text, offersStart = false) {
  openLobby();
  show("notice", true);
  show("join", false);
  show("new-game", false);
  show("to-start", offersStart);
  byId("notice-title").textContent = title;
  byId("notice-text").textContent = text;
}

export async function openInvitation(invitation) {
  // The seat goes to the first browser that accepts, which is known again by this number.
  const made = crypto.getRandomValues(new Uint32Array(4)).join("-").padEnd(16, "-");
  if (!localStorage.getItem("browser")) localStorage.setItem("browser", made);
  const refused = (error) => openNotice("You cannot join by this link", error.message);
  const accept = () =>
    askWithRetry("invitation", invitation, { browser: localStorage.getItem("browser") }).then(
      ({ key }) => location.replace(`#game=${key}`),
      refused,
    );
  try {
    const { seat, name, isTaken } = await askWithRetry("invitation", invitation);
    if (isTaken) return await accept();
    openNotice(`You are invited to play ${name}`, "Once you take the seat, only this browser will see its cards.");
    show("notice-pawn", true).replaceChildren(pawn(seat));
    show("join", true).onclick = accept;
    byId("join").focus({ preventScroll: true });
  } catch (error) {
    refused(error);
  }
}

export async function openSetup() {
  const hostKey = localStorage.getItem("hostKey");
  drawUnfinishedGames();
  try {
    new Setup(await askWithRetry("lobby", hostKey), hostKey);
  } catch (error) {
    return openNotice("No game can be started here", error.message);
  }
  openLobby();
  show("setup", true);
}

async function drawUnfinishedGames() {
  const games = listGames();
  const summaries = await Promise.all(games.map(({ key }) => askWithRetry("game/summary", key).catch(() => deleteGame(key))));
  const rows = games
    .map((game, index) => ({ ...game, summary: summaries[index] }))
    .filter(({ summary }) => summary && summary.phase !== "over")
    .map(({ key, openedAt, summary }, index) => {
      const title = make("b", "", index ? "Resume another game" : "Go back to your unfinished game");
      const link = make("a", "button", title, make("small", "faint", formatSummary(summary, openedAt)));
      return make("li", "", Object.assign(link, { href: `#game=${key}` }));
    });
  show("unfinished", rows.length > 0).replaceChildren(...rows);
}

function radios(id, name, labels, chosen) {
  const choices = Object.entries(labels).map(([value, label]) => {
    const input = Object.assign(make("input"), { type: "radio", name, value, checked: value === String(chosen) });
    return make("label", "", input, make("span", "", label));
  });
  byId(id).replaceChildren(...choices);
}

class Setup {
  constructor(lobby, hostKey) {
    this.lobby = lobby;
    this.form = byId("setup");
    this.offers = new Map(lobby.offers.map((offer) => [offer.id, offer]));
    const last = JSON.parse(sessionStorage.getItem("lastSetup"));
    const usual = last?.seats.every((id) => this.offers.has(id)) ? last : lobby.usual;
    radios("sizes", "size", Object.fromEntries(lobby.sizes.map(({ size }) => [size, `${size}×${size}`])), usual.size);
    radios("lengths", "pace", { quick: "Quick", full: "Full" }, usual.cards ? "quick" : "full");
    radios("counts", "count", { 1: "Solo", 2: "Two", 3: "Three", 4: "Four" }, usual.seats.length);
    this.form.elements.lookahead.checked = usual.lookahead;
    this.seats = lobby.seatNames.map((name, seat) => this.seatChoice(name, seat, usual.seats[seat] ?? "greedy"));
    byId("seat-choices").replaceChildren(...this.seats.map(({ row }) => row));
    this.form.onchange = () => this.refresh();
    this.form.onsubmit = (event) => {
      event.preventDefault();
      this.start(hostKey);
    };
    this.refresh();
  }

  seatChoice(name, seat, chosen) {
    const select = Object.assign(make("select"), { ariaLabel: `${name} is played by` });
    const groups = {};
    for (const { id, group, label, note } of this.offers.values()) {
      groups[group] ??= select.appendChild(Object.assign(make("optgroup"), { label: group }));
      groups[group].append(new Option(id.startsWith("run:") ? `${label}: ${note}` : label, id));
    }
    select.value = chosen;
    const note = make("small", "faint");
    return { select, note, row: make("li", "", pawn(seat), select, note) };
  }

  wish() {
    const { size, count, pace, lookahead } = this.form.elements;
    return {
      size: Number(size.value),
      seats: this.seats.slice(0, Number(count.value)).map(({ select }) => select.value),
      cards: pace.value === "quick" ? QUICK_CARDS : null,
      lookahead: lookahead.checked,
    };
  }

  refresh() {
    const { size, seats } = this.wish();
    this.seats.forEach(({ row, select, note }, seat) => {
      row.hidden = seat >= seats.length;
      const offer = this.offers.get(select.value);
      note.textContent = offer.id.includes(":") ? `${offer.label}: ${offer.note}` : offer.note; // the select clips it
    });
    const cards = this.lobby.sizes.find((each) => each.size === size).cards[seats.length - 1];
    const [quick, full] = byId("lengths").querySelectorAll("span");
    quick.textContent = `Quick: ${counted(Math.min(QUICK_CARDS, cards), "card")}`;
    full.textContent = `Full: ${counted(cards, "card")}`;
    show(
      "lookahead-choice",
      seats.some((id) => id === "shipped" || id.includes(":")),
    );
    show("setup-error", false);
  }

  async start(hostKey) {
    Object.assign(byId("start"), { disabled: true, textContent: "Setting up the table…" });
    try {
      const { key } = await askWithRetry("games", hostKey, this.wish());
      sessionStorage.setItem("lastSetup", JSON.stringify(this.wish()));
      location.hash = `game=${key}`;
    } catch (error) {
      show("setup-error", true).textContent = error.message;
      Object.assign(byId("start"), { disabled: false, textContent: "Start the game" });
    }
  }
}
