// Which model the chat talks to.

import { byId, setText, showText } from "./dom.js";
import { number } from "./format.js";

const CHAT_HINT =
  "Send a message. Its answer comes with a timeline of its way through the workers. " +
  "Send another, and the conversation so far can come from the cache.";
const COMPLETION_HINT =
  "This model has no chat template, so it continues your text instead of answering it. " +
  "Each message stands alone.";

const picker = byId("model");
const models = new Map();

export const chosenModel = () => models.get(picker.value);

export function listenForModel() {
  picker.addEventListener("change", describeChoice);
}

/** The chosen model stays while its workers are away: another must never answer in its place. */
export function showModels(listed) {
  const chosen = chosenModel();
  models.clear();
  if (chosen && !listed.some(({ id }) => id === chosen.id)) {
    models.set(chosen.id, { ...chosen, away: true });
  }
  for (const model of listed) models.set(model.id, model);
  const names = [...models.keys()];
  if (names.length !== picker.length || names.some((name, i) => name !== picker[i].value)) {
    picker.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen?.id)));
  }
  describeChoice();
}

function describeChoice() {
  const model = chosenModel();
  picker.hidden = models.size < 2;
  showText(byId("model-name"), picker.hidden ? (model?.id ?? "No model yet") : "");
  setText(byId("context"), model ? context(model) : "");
  setText(byId("hint"), hint(model));
  byId("message").placeholder = model?.chat === false ? "Text to continue" : "Message";
  byId("send").disabled = !model;
}

const context = (model) =>
  model.away ? "not served now" : `${number(model.max_model_len)} tokens of context`;

function hint(model) {
  if (!model) return "The chat opens when a worker has loaded a model.";
  return model.chat ? CHAT_HINT : COMPLETION_HINT;
}
