// The only ways in which the page builds itself: a template's copy, and plain text.

export const byId = (id) => document.getElementById(id);

export const copyTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

export function textElement(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

/** Leaves unchanged text alone, so that a selection lasts and screen readers stay quiet. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Takes the text for each selector. */
export function fill(root, texts) {
  for (const [selector, text] of Object.entries(texts)) setText(root.querySelector(selector), text);
}

export function showText(element, text) {
  setText(element, text);
  element.hidden = !text;
}

/** The tone is "good", "warning", "bad" or "quiet". */
export function setState(element, text, tone) {
  setText(element, text);
  element.dataset.tone = tone;
}

export function setShare(element, property, fraction) {
  element.style.setProperty(property, `${100 * fraction}%`);
}

export const nextEvent = (target, type) =>
  new Promise((resolve) => target.addEventListener(type, resolve, { once: true }));
