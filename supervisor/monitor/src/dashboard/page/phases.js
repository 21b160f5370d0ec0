// Shows where the time of an outage or a start went, as a bar and its legend.

import { formatDuration, h, svg } from "./dom.js";

/** The parts of an incident's outage: its detection, the phases of the start, and what they leave, if that is over 1%. */
export function partsOfOutage({ detected_after_ms, outage_ms, phases }) {
  const parts = [{ name: "detection", ms: detected_after_ms }, ...phases];
  const rest = (outage_ms ?? 0) - total(parts);
  return rest > outage_ms / 100 ? [...parts, { name: "other", ms: rest }] : parts;
}

export const total = (parts) => parts.reduce((sum, it) => sum + it.ms, 0);

export function phaseBar(parts) {
  const share = (some) => `${(100 * total(some)) / Math.max(1, total(parts))}%`;
  const segment = (it, index) =>
    svg("rect", { "data-phase": it.name, x: share(parts.slice(0, index)), width: share([it]), height: 12 });
  const entry = (it) => h("span", { "data-phase": it.name }, `${it.name} ${formatDuration(it.ms)}`);
  return h("div", { class: "phases" },
    svg("svg", { width: "100%", height: 12, "aria-hidden": true }, parts.map(segment)),
    h("p", {}, parts.map(entry)));
}

export function describeStart({ phase, estimate_ms }) {
  const estimate = estimate_ms == null ? "" : ` From this phase on, the last start took ${formatDuration(estimate_ms)}.`;
  return `Starting: ${phase}.${estimate}`;
}
