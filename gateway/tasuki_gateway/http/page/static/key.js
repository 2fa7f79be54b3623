// The API key, and the form that asks for it.

import { byId, nextEvent, showText } from "./dom.js";

const STORED_AS = "tasuki-key";
const form = byId("key-form");
const input = byId("key");
let key = withStorage((storage) => storage.getItem(STORED_AS)) ?? "";

export const currentKey = () => key;

/** For when the gateway has refused the key that we have, if any. Ends once there is another. */
export async function askForKey() {
  showText(byId("key-problem"), key && "The gateway did not accept that key.");
  keep("");
  form.hidden = false;
  byId("forget-key").hidden = true;
  input.focus();
  input.select();
  await nextEvent(form, "submit");
}

export function closeKeyForm() {
  form.hidden = true;
  form.reset();
  byId("forget-key").hidden = !key;
}

export function listenForKey() {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    showText(byId("key-problem"), ""); // so that a second wrong key is announced too
    keep(input.value.trim());
  });
  byId("forget-key").addEventListener("click", () => {
    keep("");
    location.reload(); // which forgets the conversation too
  });
}

function keep(given) {
  key = given;
  withStorage((storage) => (key ? storage.setItem(STORED_AS, key) : storage.removeItem(STORED_AS)));
}

/** A browser may forbid storage. The key then lasts until a reload. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}
