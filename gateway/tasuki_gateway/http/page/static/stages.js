// From an answer's timings to the stages of its timeline. Times are in ms since it arrived.

import { count, duration, facts } from "./format.js";

/** The gateway reports lengths and not starts, so the stages are laid back from the first token. */
export function layStages(timings, usage, elapsedMs) {
  const { queue_ms, prefill_ms, ttft_ms, decode_worker, prefill_worker, migrations } = timings;
  const gatewayMs = Math.max(0, ttft_ms - prefill_ms - queue_ms);
  const prefillStart = gatewayMs + queue_ms;
  const decodeMs = Math.max(0, elapsedMs - ttft_ms);
  const computed = usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens;
  const gaps = usage.completion_tokens - 1;
  // After a migration, the worker that finished the answer may not be the one that began it.
  const computer = prefill_worker ?? (migrations ? "a decode worker" : decode_worker);
  const overhead = migrations ? "routing, and any time on a lost worker" : "tokenizing, routing, hops";
  return [
    { name: "gateway", start: 0, ms: gatewayMs, where: overhead },
    { name: "queue", start: gatewayMs, ms: queue_ms, where: "" },
    {
      name: "prefill",
      start: prefillStart,
      ms: prefill_ms,
      where: facts(computer, `${count(computed, "token")} computed`),
    },
    { name: "transfer", ms: timings.transfer_ms, ...placeTransfer(timings, prefillStart) },
    {
      name: "decode",
      start: ttft_ms,
      ms: decodeMs,
      where: facts(decode_worker, gaps > 0 && `${duration(decodeMs / gaps)} a token`),
    },
  ];
}

/**
 * A prefill worker's pages are copied as it makes them, and the last just after the first token,
 * so that transfer lies across the first token. A peer's cached prefix is pulled before the rest.
 */
function placeTransfer({ transfer_ms, ttft_ms, prefill_worker, transport }, prefillStart) {
  if (!transfer_ms) return { start: prefillStart, where: "none needed" };
  if (!prefill_worker) return { start: prefillStart, where: "a cached prefix, from a peer" };
  return { start: Math.max(prefillStart, ttft_ms - transfer_ms / 2), where: `over ${transport}` };
}
