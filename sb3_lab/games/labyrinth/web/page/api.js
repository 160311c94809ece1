// Talking to the server.

import { show } from "./dom.js";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// Long enough for a first start, in which the server compiles the game's rules.
const TIMEOUT = 120_000;
const RETRY_DELAY = 1000;

/** Resolves to the answer. Rejects with a Refusal, or with another error if the connection failed. */
export async function ask(path, key, body, timeout = TIMEOUT) {
  const response = await fetch(`api/${path}`, {
    method: body ? "POST" : "GET",
    headers: { Authorization: `Bearer ${encodeURIComponent(key ?? "")}`, "Content-Type": "application/json" },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(timeout),
  });
  const answer = await response.json();
  if (!response.ok) throw new Refusal(response.status, answer.error);
  return answer;
}

/** As `ask`, but repeats the request until the server responds. Rejects only with a Refusal. */
export async function askWithRetry(path, key, body) {
  for (;;) {
    const response = await ask(path, key, body).catch((error) => error);
    const isOffline = response instanceof Error && !(response instanceof Refusal);
    show("offline", isOffline);
    if (response instanceof Refusal) throw response;
    if (!isOffline) return response;
    await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY));
  }
}
