// Keeps the page up to date, and says so when it cannot.

import { get, repeat } from "./api.js";
import { $, clock, h, hasEnded, pill, show, table, tone } from "./dom.js";
import { showIncidents } from "./incidents.js";
import { showJob } from "./job.js";
import { followLogs } from "./logs.js";
import { notePace, showPace } from "./pace.js";
import { showRing } from "./ring.js";

const LOOK_EVERY = 400;
const LOST_AFTER = 4000;

let overview = null;
let heardAt = null;

async function look() {
  try {
    overview = await get("overview", LOST_AFTER);
  } catch (error) {
    return showLoss(error.message);
  }
  heardAt = Date.now();
  notePace(overview);
  render();
}

function showLoss(reason) {
  const age = heardAt && `What you see is from ${clock(heardAt)}. `;
  show($("banner"), h("p", { class: "bad" }, h("b", {}, "Lost the controller. "), `${reason} `, age, "Trying again…"));
  showContact(false);
  document.title = "no controller · Ringkeeper";
}

function showContact(isLive) {
  document.body.classList.toggle("stale", !isLive);
  $("contact").className = `pill ${isLive ? "good" : "bad"}`;
  show($("contact"), isLive ? "live" : "offline");
}

const anchor = (job) => `#${encodeURIComponent(job.name)}`;

/** The one asked for, or else the newest of those most in need of a look. */
function chosen(jobs) {
  const live = jobs.filter((job) => !hasEnded(job));
  const asked = jobs.find((job) => anchor(job) === location.hash);
  return asked ?? live.findLast((job) => job.state !== "running") ?? live.at(-1) ?? jobs.at(-1);
}

function render() {
  if (!overview) return;
  const { controller, jobs, nodes } = overview.status;
  const job = chosen(jobs);
  const troubles = [controller.store_error && `Nothing can be started: ${controller.store_error}`, controller.monitoring_error];
  show($("banner"), troubles.filter(Boolean).map((text) => h("p", { class: "warn" }, text)));
  showContact(true);
  document.title = job ? `${job.name}: ${job.state} · Ringkeeper` : "Ringkeeper";

  const tab = (it) => h("a", { href: anchor(it), class: tone(it.state), "aria-current": it === job }, it.name);
  show($("jobs"), jobs.length > 1 && jobs.toSorted((a, b) => hasEnded(a) - hasEnded(b) || b.run - a.run).map(tab));
  showNodes(controller, nodes);
  $("job").hidden = !job;
  $("no-job").hidden = !!job;
  if (!job) return;

  const incidents = overview.incidents.filter((it) => it.job === job.name);
  const faults = incidents.filter((it) => it.kind !== "jitter");
  showJob(job, faults, overview);
  showRing(job);
  showPace(job, faults, overview.now_ms);
  showIncidents($("jitter").checked ? incidents : faults, job, overview.now_ms);
  followLogs(job, nodes);
}

function showNodes({ machine, standbys }, nodes) {
  const others = standbys.map((it) => it.machine).join(", ");
  show($("controller"), `controller on ${machine}`, others && `; standing by: ${others}`);
  const row = (it) => [it.name, [pill(it.state), it.reason && ` ${it.reason}`], it.host, it.address, it.gpus.length];
  show($("nodes"), table(["Node", "State", "Host", "Ring address", "GPUs"], nodes.map(row)));
}

addEventListener("hashchange", render);
$("jitter").addEventListener("change", render);
repeat(look, LOOK_EVERY);
