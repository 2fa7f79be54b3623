// Draws where one answer's time went.

import { copyTemplate, fill, setShare, textElement } from "./dom.js";
import { count, duration, number, percent } from "./format.js";
import { layStages } from "./stages.js";

// A long decode would leave the stages before it too thin to see, so they keep this much width.
const EARLY_SHARE = 0.6;

export function drawTimeline(timings, usage, elapsedMs) {
  const stages = layStages(timings, usage, elapsedMs);
  const scale = makeScale(stages);
  const element = copyTemplate("timeline-template");
  element.querySelector("summary").append(...headlines(timings, usage));
  element.querySelector(".stages").append(...stages.map((stage) => drawStage(stage, scale)));
  element.classList.toggle("shortened", scale.shortened);
  setShare(element, "--first-token", scale.place(timings.ttft_ms));
  const caveats = [
    timings.transfer_ms > 0 && "Transfer overlaps prefill: its length is measured, but not its start.",
    `Decode is timed by this browser${scale.shortened ? ", and its bar is shortened" : ""}.`,
  ];
  fill(element, { ".end": duration(scale.end), ".caveat": caveats.filter(Boolean).join(" ") });
  return element;
}

/** Linear until all but decode have ended. What remains is squeezed, if it has to be. */
function makeScale(stages) {
  const lastEnd = (some) => Math.max(...some.map(({ start, ms }) => start + ms));
  const end = lastEnd(stages);
  const knee = lastEnd(stages.filter(({ name }) => name !== "decode"));
  const share = Math.max(EARLY_SHARE, knee / end);
  const place = (ms) =>
    ms <= knee ? (share * ms) / knee : share + ((1 - share) * (ms - knee)) / (end - knee);
  return { end, place, shortened: knee / end < EARLY_SHARE };
}

function drawStage({ name, start, ms, where }, { place }) {
  const row = copyTemplate("stage-template");
  row.classList.add(name);
  fill(row, { ".name": name, ".time": ms ? duration(ms) : "–", ".where": where });
  const bar = row.querySelector(".bar");
  bar.hidden = !ms;
  setShare(bar, "left", place(start));
  setShare(bar, "width", place(start + ms) - place(start));
  return row;
}

function headlines({ ttft_ms, migrations }, usage) {
  const cached = usage.prompt_tokens_details.cached_tokens;
  const ofPrompt = `${number(cached)} of ${count(usage.prompt_tokens, "token")}`;
  return [
    headline(duration(ttft_ms), "to first token"),
    headline(count(usage.completion_tokens, "token"), "written"),
    headline(percent(cached / usage.prompt_tokens), `cache hit, ${ofPrompt}`),
    ...(migrations ? [headline(count(migrations, "migration"), "between decode workers")] : []),
  ];
}

function headline(figure, meaning) {
  const element = textElement("span", ` ${meaning} `, "headline");
  element.prepend(textElement("b", figure));
  return element;
}
