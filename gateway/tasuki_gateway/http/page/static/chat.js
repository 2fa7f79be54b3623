// The conversation: what is sent, and what is remembered of it.

import { byId } from "./dom.js";
import { openStream } from "./gateway.js";
import { chosenModel } from "./models.js";
import { Turn } from "./turn.js";

const COMPLETION_TOKENS = 256; // a base model seldom stops by itself
const NEAR_END_PX = 4;

const input = byId("message");
let history = [];
let answering = null; // the AbortController of the answer that is being written

export function startChat() {
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    if (answering || !chosenModel() || !input.value.trim()) return;
    ask(input.value);
    input.value = "";
  });
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    input.form.requestSubmit();
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing) answering?.abort();
  });
  byId("stop").addEventListener("click", () => answering?.abort());
  byId("new-chat").addEventListener("click", () => {
    answering?.abort();
    history = [];
    byId("turns").replaceChildren();
    input.focus();
  });
  followEnd(byId("scroller"), byId("turns"));
}

async function ask(text) {
  const model = chosenModel();
  const past = history; // a new chat may replace it before this answer has ended
  const question = { role: "user", content: text };
  const turn = new Turn(text, model.id);
  byId("turns").append(turn.element);
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  const controller = new AbortController();
  setAnswering(controller);
  try {
    await stream(turn, request(model, [...past, question]), controller.signal);
    past.push(question, turn.message);
  } catch (error) {
    if (controller.signal.aborted) {
      turn.showStopped();
      if (turn.message.content) past.push(question, turn.message);
    } else {
      turn.showFailure(error.message, () => {
        turn.element.remove();
        ask(text);
      });
    }
  } finally {
    setAnswering(null);
  }
}

function request(model, messages) {
  if (model.chat) return { path: "v1/chat/completions", fields: { model: model.id, messages } };
  const fields = { model: model.id, prompt: messages.at(-1).content, max_tokens: COMPLETION_TOKENS };
  return { path: "v1/completions", fields };
}

async function stream(turn, { path, fields }, signal) {
  const sent = performance.now();
  const { id, events } = await openStream(path, fields, signal);
  turn.showRequestId(id);
  for await (const { choices, timings, usage } of events) {
    for (const { delta, text, finish_reason } of choices) {
      turn.write(delta?.content ?? text, delta?.reasoning_content);
      if (finish_reason) turn.showFinish(finish_reason);
    }
    if (timings) turn.showTimeline(timings, usage, performance.now() - sent);
  }
}

function setAnswering(controller) {
  answering = controller;
  // The button that has the focus may be about to go.
  if (document.activeElement.matches("#composer button, body")) input.focus({ preventScroll: true });
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  byId("turns").ariaBusy = String(Boolean(controller));
}

/** Keeps the newest text in view, unless the reader has scrolled up. */
function followEnd(scroller, content) {
  let end = 0;
  const observer = new ResizeObserver(() => {
    const wasAtEnd = scroller.scrollTop >= end - NEAR_END_PX;
    end = scroller.scrollHeight - scroller.clientHeight;
    if (wasAtEnd) scroller.scrollTop = end;
  });
  observer.observe(content);
  observer.observe(scroller); // which shrinks for a long message, or a phone's keyboard
}
