// The job in a sentence and a few figures: what someone back from a weekend reads first.

import { $, count, h, hasEnded, pill, show, span } from "./dom.js";
import { currentPace } from "./pace.js";

/** The controller sends no more than this. */
const FAULTS_KEPT = 200;

export function showJob(job, faults, { times, now_ms, incidents }) {
  const isCut = incidents.filter((it) => it.kind !== "jitter").length >= FAULTS_KEPT;
  const own = faults.filter((it) => it.run === job.run);
  const held = job.held_for_ms != null && `held: no verdicts for another ${span(job.held_for_ms)}`;
  show($("headline"),
    h("h1", {}, h("span", { class: "name" }, job.name), pill(job.state)),
    h("p", {}, job.reason && `${capital(job.reason)}. `, story(own, now_ms, isCut)),
    h("p", { class: "quiet" }, `run ${job.run} · epoch ${job.epoch}`, job.url && ` · serves ${job.url}/v1`),
    [held, ...job.warnings].filter(Boolean).map((text) => h("p", { class: "note warn" }, capital(text))));

  const { useful_ms, watched_ms } = times[job.run] ?? {};
  const pace = currentPace(job);
  const recoveries = own.filter(interrupts).map((it) => it.recovered_after_ms).filter((ms) => ms != null);
  show($("figures"),
    watched_ms
      ? figure("Useful time", `${(Math.floor((1000 * useful_ms) / watched_ms) / 10).toFixed(1)}%`, `of ${span(watched_ms)}`)
      : figure("Useful time", "–", hasEnded(job) ? "not measured" : "not running yet"),
    figure("Throughput", pace?.text ?? "–", pace?.unit ?? "none reported"),
    job.checkpoint
      ? figure("Checkpoint age", span(job.checkpoint.age_ms), `step ${job.checkpoint.step}`)
      : figure("Checkpoint age", "–", "none reported"),
    recoveries.length
      ? figure("Last recovery", span(recoveries[0]), `slowest ${span(Math.max(...recoveries))}`)
      : figure("Last recovery", "–", "none yet"),
    job.traffic && figure("Queue", job.traffic.queued, `${count(job.traffic.active, "request")} active`));
}

const figure = (name, value, detail) =>
  h("div", { class: "card" }, h("h2", {}, name), h("b", {}, value), h("span", { class: "quiet" }, detail));

const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export const interrupts = (incident) => !incident.action.startsWith("none");

export function blamed({ culprits }) {
  const names = culprits.map((it) => (it.rank == null ? `node ${it.node}` : `rank ${it.rank} on ${it.node}`));
  return names.length > 2 ? `${names[0]} and ${names.length - 1} more` : names.join(" and ");
}

function story(faults, now, isCut) {
  if (!faults.length) return isCut ? "No recent faults." : "No faults in this run.";
  const open = faults.filter((it) => !it.recovered_at).length;
  const outcome = open ? `${open} not recovered` : faults.length > 1 ? "all recovered" : "recovered";
  const [last] = faults;
  const ago = span(Math.max(1000, now - Date.parse(last.detected_at)));
  const what = [last.kind, blamed(last)].filter(Boolean).join(", ");
  return `${count(faults.length, isCut ? "recent fault" : "fault")}, ${outcome}. The last was ${ago} ago: ${what}.`;
}
