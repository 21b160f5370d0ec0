// Shows the incidents on a timeline, and as a list whose entries open to their evidence.

import { get } from "./api.js";
import { $, formatTime, h, hasEnded, show, formatDuration, svg } from "./dom.js";
import { blamed, interrupts, outageOf } from "./job.js";
import { partsOfOutage, phaseBar } from "./phases.js";

/** The list's elements by incident id. They are reused, so that an open entry stays open as others arrive. */
const entries = new Map();

export function showIncidents(incidents, job, now) {
  for (const id of entries.keys()) if (!incidents.some((it) => it.id === id)) entries.delete(id);
  const list = incidents.map((it) => entry(it, it.run === job.run && !hasEnded(job)));
  const shown = [...$("incidents").children];
  if (list.length !== shown.length || list.some((it, index) => it !== shown[index])) {
    $("incidents").replaceChildren(...list);
  }
  show($("timeline"), incidents.length ? timeline(incidents, now) : h("p", { class: "quiet" }, "None."));
}

const severity = (it) => (it.kind === "jitter" ? "idle" : interrupts(it) ? "bad" : "warn");

function timeline(incidents, now) {
  const began = (it) => Date.parse(it.detected_at) - it.detected_after_ms;
  const reach = Math.max(15_000, 1.15 * (now - Math.min(...incidents.map(began))));
  const width = $("timeline").clientWidth;
  const x = (at) => width * (1 - (now - at) / reach);
  const mark = (it) => {
    const length = Math.max(4, x(Date.parse(it.recovered_at ?? it.detected_at)) - x(began(it)));
    return svg("rect", { class: `mark ${severity(it)}`, x: Math.min(x(began(it)), width - 4), width: length, height: 14, rx: 2 },
      svg("title", {}, `${formatTime(it.detected_at)} ${it.kind}`));
  };
  return svg("svg", { width, height: 34, role: "img", "aria-label": "When they happened" },
    svg("rect", { class: "span", y: 4, width, height: 6, rx: 3 }),
    incidents.map(mark),
    svg("text", { y: 29 }, `${formatDuration(reach)} ago`),
    svg("text", { x: width, y: 29, "text-anchor": "end" }, "now"));
}

function entry(incident, isLive) {
  const { id, kind, detected_at } = incident;
  if (!entries.has(id)) {
    const element = h("details", {}, h("summary", {}), h("div", {}));
    element.addEventListener("toggle", () => showEvidence(id, element));
    entries.set(id, { element });
  }
  const known = entries.get(id);
  const version = JSON.stringify([incident, isLive]);
  if (known.version !== version) {
    known.version = version;
    show(known.element.firstChild,
      h("time", { class: "quiet", datetime: detected_at }, formatTime(detected_at)),
      h("span", { class: "what" }, h("b", { class: severity(incident) }, kind), " ", blamed(incident)),
      outcome(incident, isLive));
    showEvidence(id, known.element);
  }
  return known.element;
}

function outcome(incident, isLive) {
  const { kind, recovered_at } = incident;
  const outage = outageOf(incident);
  const say = (tone, text) => h("span", { class: `outcome ${tone}` }, text);
  if (kind === "jitter") return say("idle", "cleared by itself");
  const ending = incident.outcome === "cleared" ? "cleared by itself" : "recovered";
  if (recovered_at) return say("good", outage == null ? ending : `${ending} in ${formatDuration(outage)}`);
  if (!isLive) return say("bad", "not recovered");
  if (incident.outcome === "waiting") return say("warn", "waiting for it to clear…");
  return say("warn", interrupts(incident) ? "recovering…" : "still so");
}

async function showEvidence(id, element) {
  if (!element.open) return;
  try {
    const incident = await get(`incidents/${id}`);
    const { run, epoch, detected_after_ms, action, evidence, phases } = incident;
    show(element.lastChild,
      phases.length > 0 && phaseBar(partsOfOutage(incident)),
      h("pre", {}, evidence.join("\n")),
      h("p", {}, `Seen after ${formatDuration(detected_after_ms)}. Action: ${action}.`),
      h("p", { class: "quiet" }, `run ${run} · epoch ${epoch} · `, h("code", {}, `supervisor incidents ${id}`)));
  } catch (error) {
    show(element.lastChild, h("p", { class: "quiet" }, error.message));
  }
}
