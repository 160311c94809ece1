// The address says which screen this is. Keys follow the #, which browsers never send anywhere.

import { byId } from "./dom.js";
import { Game } from "./game.js";
import { openInvitation, openSetup } from "./lobby.js";

const address = new URLSearchParams(location.hash.slice(1));
addEventListener("hashchange", () => location.reload());
addEventListener("pageshow", (event) => event.persisted && location.reload()); // Back must not show a stale page.
byId("open-help").onclick = () => byId("help").showModal();

if (address.has("host")) {
  localStorage.setItem("hostKey", address.get("host"));
  history.replaceState(null, "", location.pathname);
}
if (address.has("game")) new Game(address.get("game")).run();
else if (address.has("join")) openInvitation(address.get("join"));
else openSetup();
