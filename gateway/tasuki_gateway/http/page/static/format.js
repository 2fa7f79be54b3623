// Numbers, as the page writes them.

export const number = (value) => value.toLocaleString("en");

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export function duration(ms) {
  if (ms < 9.95) return `${ms.toFixed(1)} ms`;
  if (ms < 999.5) return `${ms.toFixed(0)} ms`;
  return `${(ms / 1000).toFixed(ms < 9995 ? 2 : 1)} s`;
}

export function ago(seconds) {
  if (seconds < 1) return "now";
  if (seconds < 60) return `${Math.floor(seconds)} s ago`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ago`;
  return `${Math.floor(seconds / 3600)} h ago`;
}

/** Only nothing is 0%, and only everything is 100%. */
export function percent(fraction) {
  if (fraction > 0 && fraction < 0.01) return "<1%";
  return `${fraction < 1 ? Math.min(99, Math.round(100 * fraction)) : 100}%`;
}

export const facts = (...parts) => parts.filter(Boolean).join(" · ");
