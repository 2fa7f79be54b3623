// One worker's card. It is updated in place, so that focus and open links outlast a poll.

import { copyTemplate, fill, setShare, setState } from "./dom.js";
import { ago, count, facts, number, percent } from "./format.js";

const STALL_S = 10; // far longer than a step should take

export const hasWork = ({ running, waiting }) => running + waiting > 0;

export class WorkerCard {
  element = copyTemplate("worker-template");
  needsAttention = false;
  #linksElement = this.element.querySelector(".links");
  #links = [];
  #busySince = null;

  constructor() {
    this.#linksElement.addEventListener("toggle", () => this.#showLinks());
  }

  update(worker, { severalModels, prefilling }) {
    const { pages_in_use, pages_cached, pages_total, preemptions } = worker;
    fill(this.element, {
      ".id": worker.id,
      ".about": facts(worker.device, worker.kernels, `pid ${worker.pid}`, severalModels && worker.model),
      ".running": number(worker.running),
      ".waiting": number(worker.waiting),
      ".kv": percent(pages_in_use / pages_total),
      ".last-step": worker.last_step_s === null ? "never" : ago(worker.last_step_s),
      ".pages": facts(
        `${count(pages_total, "page")}: ${number(pages_in_use)} in use, ${number(pages_cached)} cached`,
        preemptions && count(preemptions, "preemption"),
      ),
    });
    setShare(this.element.querySelector(".in-use"), "width", pages_in_use / pages_total);
    setShare(this.element.querySelector(".cached"), "width", pages_cached / pages_total);
    this.#links = worker.links;
    this.#showLinks();
    this.#busySince = hasWork(worker) ? (this.#busySince ?? performance.now()) : null;
    const [state, tone] = this.#state(worker, prefilling);
    setState(this.element.querySelector(".state"), state, tone);
    this.needsAttention = tone === "bad" || tone === "warning";
  }

  #state({ role, draining, last_step_s, links }, prefilling) {
    const busy = this.#busySince !== null;
    // An old last step alone is no stall: the worker may have been idle until a moment ago.
    const busyS = busy ? (performance.now() - this.#busySince) / 1000 : 0;
    if (Math.min(busyS, last_step_s ?? Infinity) > STALL_S) {
      // A decode worker also takes no step while a long prompt is being computed for it.
      const excused = role === "decode" && prefilling;
      return excused ? ["may be waiting on prefill", "warning"] : ["no progress", "bad"];
    }
    if (draining) return ["draining", "warning"];
    if (links.some((link) => !link.transport)) return ["link down", "warning"];
    return busy ? ["working", "good"] : ["idle", "quiet"];
  }

  /** Each is listed only on request, since a cluster has as many as the square of its workers. */
  #showLinks() {
    const links = this.#links;
    const up = links.filter((link) => link.transport);
    const transports = [...new Set(up.map((link) => link.transport))].join(", ");
    this.#linksElement.hidden = !links.length;
    fill(this.#linksElement, {
      summary: facts(`${up.length} of ${count(links.length, "link")} up`, transports),
      p: this.#linksElement.open ? links.map(describeLink).join("\n") : "",
    });
  }
}

function describeLink({ peer, transport, reason, pages_pulled, failures }) {
  const pulled = `${count(pages_pulled, "page")} pulled`;
  return `${peer}: ${facts(transport ?? "down", pulled, failures && count(failures, "failure"), reason)}`;
}
