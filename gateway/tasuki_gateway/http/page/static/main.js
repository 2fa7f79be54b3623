// Starts the page, and keeps it in step with the gateway's status.

import { startChat } from "./chat.js";
import { showCluster } from "./cluster.js";
import { byId, nextEvent, setState, showText } from "./dom.js";
import { fetchStatus, KeyRefused } from "./gateway.js";
import { askForKey, closeKeyForm, listenForKey } from "./key.js";
import { listenForModel, showModels } from "./models.js";

const POLL_MS = 1000;

const main = document.querySelector("main");

/** One call at a time, so that a slow gateway is not given more to do. */
async function poll() {
  for (;;) {
    while (document.hidden) await nextEvent(document, "visibilitychange");
    try {
      showStatus(await fetchStatus());
    } catch (error) {
      if (error instanceof KeyRefused) {
        showLocked();
        await askForKey();
        continue;
      }
      showHealth("Unreachable", "bad", `${error.message} Trying again.`);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

function showStatus(status) {
  showModels(status.models);
  showCluster(status);
  const serving = status.workers.some(({ role, draining }) => role === "decode" && !draining);
  if (serving) showHealth("Serving", "good");
  else showHealth("No decode worker is ready", "bad");
  if (main.hidden) {
    closeKeyForm();
    main.hidden = false;
    byId("message").focus({ preventScroll: true });
  }
}

function showLocked() {
  main.hidden = true;
  showHealth("Locked", "quiet");
}

function showHealth(state, tone, outage = "") {
  setState(byId("health"), state, tone);
  showText(byId("outage"), outage);
  byId("cluster").classList.toggle("stale", Boolean(outage));
}

listenForKey();
listenForModel();
startChat();
poll();
