// Calls to the gateway. Each failure is an Error whose message can be shown.

import { currentKey } from "./key.js";

const STATUS_DEADLINE_MS = 5000; // the gateway itself waits a second for a silent worker

export class KeyRefused extends Error {}

export async function fetchStatus() {
  const response = await call("status", { signal: AbortSignal.timeout(STATUS_DEADLINE_MS) });
  return response.json().catch(() => {
    throw new Error("The gateway's status could not be read.");
  });
}

/** Gives the request's id, and its events. Aborting closes the connection, which stops the work. */
export async function openStream(path, fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
  const response = await call(path, { method: "POST", body, signal });
  return { id: response.headers.get("x-request-id"), events: readEvents(response.body) };
}

async function call(path, options) {
  const request = { ...options, headers: makeHeaders(), cache: "no-store" };
  const response = await fetch(path, request).catch(() => {
    throw new Error("The gateway cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new KeyRefused("The gateway needs a valid key.");
  const refusal = await response.json().catch(() => null); // a proxy's may be anything
  const why = refusal?.error?.message ?? "the gateway cannot be reached";
  throw new Error(`HTTP ${response.status}: ${why}`);
}

function makeHeaders() {
  const headers = new Headers({ "content-type": "application/json" });
  try {
    if (currentKey()) headers.set("authorization", `Bearer ${currentKey()}`);
  } catch {
    throw new KeyRefused("The key has characters that a header cannot carry.");
  }
  return headers;
}

/** Only [DONE] ends a stream well, so a cut-off answer never passes for a whole one. */
async function* readEvents(body) {
  let done = false;
  for await (const line of readLines(body)) {
    if (line === "data: [DONE]") {
      done = true;
    } else if (line.startsWith("data: ")) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(`The answer failed: ${event.error.message}`);
      yield event;
    }
  }
  if (!done) throw new Error("The connection was lost before the answer was complete.");
}

async function* readLines(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}
