// The live view: latencies, workers and Redis.

import { byId, fill, setState, setText, textElement } from "./dom.js";
import { count, duration, facts, number } from "./format.js";
import { hasWork, WorkerCard } from "./worker.js";

const MOST_ROOMY_CARDS = 6;
const NO_WORKERS = { prefill: "none: decode workers read the prompts", decode: "none" };

let cards = new Map();

export function showCluster({ latency, workers, silent_workers, refused_workers, redis }) {
  setText(byId("window"), `the last ${latency.window_s} s, on this gateway`);
  showLatency(byId("first-token"), latency.first_token_ms);
  showLatency(byId("token-gap"), latency.token_gap_ms);
  showFaults([
    ...silent_workers.map((id) => `${id} is connected, but did not answer.`),
    ...Object.entries(refused_workers).map(([id, why]) => `${id} is not in use: ${why}`),
  ]);
  showWorkers(workers);
  if (redis === null) setState(byId("redis"), "not used", "quiet");
  else setState(byId("redis"), redis, redis === "ok" ? "good" : "bad");
}

function showLatency(row, { p50, p99, count: samples }) {
  const shown = (ms) => (ms === null ? "–" : duration(ms));
  fill(row, { ".p50": shown(p50), ".p99": shown(p99), ".count": number(samples) });
}

function showFaults(faults) {
  const list = byId("faults");
  if (list.textContent === faults.join("")) return;
  list.replaceChildren(...faults.map((fault) => textElement("p", fault, "problem")));
}

function showWorkers(workers) {
  const severalModels = new Set(workers.map(({ model }) => model)).size > 1;
  const prefilling = workers.some((worker) => worker.role === "prefill" && hasWork(worker));
  cards = new Map(workers.map(({ id }) => [id, cards.get(id) ?? new WorkerCard()]));
  for (const worker of workers) cards.get(worker.id).update(worker, { severalModels, prefilling });
  byId("cluster").classList.toggle("crowded", workers.length > MOST_ROOMY_CARDS);
  for (const [role, none] of Object.entries(NO_WORKERS)) {
    const section = byId(`${role}-workers`);
    const members = workers.filter((worker) => worker.role === role);
    fill(section, { ".totals": members.length ? totals(members) : none });
    arrange(section.querySelector(".workers"), members.map(({ id }) => cards.get(id)));
  }
}

function totals(workers) {
  const total = (field) => `${number(workers.reduce((sum, each) => sum + each[field], 0))} ${field}`;
  return facts(count(workers.length, "worker"), total("running"), total("waiting"));
}

/** Those that need attention come first. Moving a card takes its focus, so it is done seldom. */
function arrange(list, shown) {
  const elements = shown
    .toSorted((a, b) => b.needsAttention - a.needsAttention)
    .map((card) => card.element);
  const unchanged = elements.every((element, index) => element === list.children[index]);
  if (!unchanged || elements.length !== list.children.length) list.replaceChildren(...elements);
}
