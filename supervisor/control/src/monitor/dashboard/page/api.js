// Asks the controller.

const ANSWER_WITHIN = 10_000;
const token = new URLSearchParams(location.search).get("token");

export async function get(path, patience = ANSWER_WITHIN) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const asked = fetch(`api/${path}`, { headers, signal: AbortSignal.timeout(patience) });
  const response = await asked.catch(() => Promise.reject(new Error("It does not answer.")));
  if (response.status === 401) throw new Error("Its token has changed: load this page again.");
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** Does `work` again and again, while the page is in view. */
export async function repeat(work, pause) {
  for (;;) {
    if (!document.hidden) await work().catch(console.error);
    await new Promise((resume) => setTimeout(resume, pause));
  }
}
