// One message and its answer, on the screen.

import { copyTemplate, fill, showText } from "./dom.js";
import { facts } from "./format.js";
import { drawTimeline } from "./timeline.js";

export class Turn {
  element = copyTemplate("turn-template");
  #answer = new Text();
  #reasoning = new Text();
  #model;

  constructor(question, model) {
    this.#model = model;
    fill(this.element, { ".question": question });
    this.#part(".answer").append(this.#answer);
    this.#part(".reasoning p").append(this.#reasoning);
  }

  get message() {
    const reasoning = this.#reasoning.length ? { reasoning_content: this.#reasoning.data } : {};
    return { role: "assistant", content: this.#answer.data, ...reasoning };
  }

  write(text, reasoning) {
    if (text) this.#answer.appendData(text);
    if (reasoning) this.#reasoning.appendData(reasoning);
    this.#part(".reasoning").hidden = !this.#reasoning.length;
  }

  showRequestId(id) {
    showText(this.#part(".origin"), facts(this.#model, id && `request ${id}`));
  }

  showFinish(reason) {
    if (reason === "length") this.#remark("Cut off at the limit on tokens.");
    else if (!this.#answer.length) this.#remark("The model ended without writing an answer.");
  }

  showTimeline(timings, usage, elapsedMs) {
    this.#part(".origin").before(drawTimeline(timings, usage, elapsedMs));
  }

  showStopped() {
    this.#remark("Stopped.");
  }

  showFailure(message, retry) {
    this.#part(".failure").hidden = false;
    fill(this.element, { ".failure span": message });
    this.#part(".failure button").addEventListener("click", retry);
  }

  #remark(text) {
    showText(this.#part(".remark"), text);
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}
