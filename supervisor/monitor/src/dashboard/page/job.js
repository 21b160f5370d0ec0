// Shows the job's headline: its state, a sentence on its faults, and a few figures.

import { $, plural, h, hasEnded, pill, show, formatDuration } from "./dom.js";
import { describeStart, total } from "./phases.js";
import { currentThroughput } from "./throughput.js";

/** The most faults that the overview holds. */
const MAX_FAULTS = 200;

export function showJob(job, faults, { times, now_ms, incidents }) {
  const isTruncated = incidents.filter((it) => it.kind !== "jitter").length >= MAX_FAULTS;
  const own = faults.filter((it) => it.run === job.run);
  const held = job.held_for_ms != null && `held: no verdicts for another ${formatDuration(job.held_for_ms)}`;
  show($("headline"),
    h("h1", {}, h("span", { class: "name" }, job.name), pill(job.state)),
    h("p", {}, job.reason && `${capitalise(job.reason)}. `, summariseFaults(own, now_ms, isTruncated)),
    h("p", { class: "quiet" }, `run ${job.run} · epoch ${job.epoch}`, job.url && ` · serves ${job.url}/v1`),
    [held, job.start && describeStart(job.start), ...job.warnings].filter(Boolean).map((text) => h("p", { class: "note warn" }, capitalise(text))));

  const { useful_ms, watched_ms } = times[job.run] ?? {};
  const throughput = currentThroughput(job);
  const recoveries = own.filter(interrupts).map(outageOf).filter((ms) => ms != null);
  const [slowest] = job.last_start.toSorted((a, b) => b.ms - a.ms);
  show($("figures"),
    watched_ms
      ? figure("Useful time", `${(Math.floor((1000 * useful_ms) / watched_ms) / 10).toFixed(1)}%`, `of ${formatDuration(watched_ms)}`)
      : figure("Useful time", "–", hasEnded(job) ? "not measured" : "not running yet"),
    figure("Throughput", throughput?.text ?? "–", throughput?.unit ?? "none reported"),
    job.checkpoint
      ? figure("Checkpoint age", formatDuration(job.checkpoint.age_ms), `step ${job.checkpoint.step}`)
      : figure("Checkpoint age", "–", "none reported"),
    recoveries.length
      ? figure("Last recovery", formatDuration(recoveries[0]), `slowest ${formatDuration(Math.max(...recoveries))}`)
      : figure("Last recovery", "–", "none yet"),
    slowest && figure("Last start", formatDuration(total(job.last_start)), `${slowest.name} ${formatDuration(slowest.ms)}`),
    job.traffic && figure("Queue", job.traffic.queued, `${plural(job.traffic.active, "request")} active`));
}

const figure = (name, value, detail) =>
  h("div", { class: "card" }, h("h2", {}, name), h("b", {}, value), h("span", { class: "quiet" }, detail));

const capitalise = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** Whether the incident ended an epoch. Other incidents are only recorded. */
export const interrupts = (incident) => ["restarted", "stopped"].includes(incident.outcome);

/** How long the job made no progress. An incident of the first release has only the time from its verdict. */
export const outageOf = (incident) => incident.outage_ms ?? incident.recovered_after_ms;

export function blamed({ culprits }) {
  const names = culprits.map((it) => (it.rank == null ? `node ${it.node}` : `rank ${it.rank} on ${it.node}`));
  return names.length > 2 ? `${names[0]} and ${names.length - 1} more` : names.join(" and ");
}

function summariseFaults(faults, now, isTruncated) {
  if (!faults.length) return isTruncated ? "No recent faults." : "No faults in this run.";
  const open = faults.filter((it) => !it.recovered_at).length;
  const outcome = open ? `${open} not recovered` : faults.length > 1 ? "all recovered" : "recovered";
  const [last] = faults;
  const ago = formatDuration(Math.max(1000, now - Date.parse(last.detected_at)));
  const what = [last.kind, blamed(last)].filter(Boolean).join(", ");
  return `${plural(faults.length, isTruncated ? "recent fault" : "fault")}, ${outcome}. The last was ${ago} ago: ${what}.`;
}
