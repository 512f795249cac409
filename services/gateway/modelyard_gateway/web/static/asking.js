// Requests to the gateway. A failed one throws an Error whose message can be shown, with the `status` if there is one.
import * as session from "./session.js";

export const NO_ANSWER = "The gateway does not answer.";
export const TIMEOUT = 30_000;
const perMinute = Number(document.querySelector("meta[name=requests-per-minute]").content) || Infinity;
// Milliseconds between updates. A page may have two things to update, and together they stay within the rate limit.
export const PACE = Math.max(1500, (2 * 60_000) / perMinute);

function noAnswer() {
  throw new Error(NO_ANSWER);
}

async function send(address, { headers, ...options }) {
  const response = await fetch(address, { headers: { "X-CSRF-Token": session.token(), ...headers }, ...options }).catch(noAnswer);
  if (response.ok) return response;
  const { status } = response, retryAfter = Number(response.headers.get("Retry-After"));
  if (status === 401) session.end();
  const { error } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(error ? `${error.message} ${error.hint}` : `The gateway answered ${status}.`), { status, retryAfter });
}

// With a body it is a POST. That has no time limit but the `signal`, because a chat or an upload may take minutes.
export async function ask(address, body, signal) {
  if (body === undefined) return send(address, { signal: signal ?? AbortSignal.timeout(TIMEOUT) });
  const isRaw = body instanceof URLSearchParams || body instanceof Blob;
  const options = { method: "POST", body: isRaw ? body : JSON.stringify(body), signal };
  const token = session.token(), person = session.person();
  try {
    return await send(address, options);
  } catch (error) {
    if (error.status !== 403) throw error;
    await checkSession();
    if (session.token() === token) throw error;
    if (session.person() === person) return send(address, options);
    throw new Error(`Nothing was done, because you are now signed in as ${session.person()}. Try again to go on under that name.`);
  }
}

export async function pageIn(response) {
  return new DOMParser().parseFromString(await response.text().catch(noAnswer), "text/html");
}

export async function checkSession() {
  session.adopt(await pageIn(await ask("/ui/session")));
}

let refusal = null, refusedUntil = 0;

// A page that nobody has asked for. These have a rate limit of their own, and none is sent before its `Retry-After`.
export async function update(address) {
  if (performance.now() < refusedUntil) throw refusal;
  try {
    const page = await pageIn(await send(address, { headers: { "X-Page-Update": "1" }, signal: AbortSignal.timeout(TIMEOUT) }));
    session.adopt(page);
    return page;
  } catch (error) {
    if (error.retryAfter) [refusal, refusedUntil] = [error, performance.now() + 1000 * error.retryAfter];
    throw error;
  }
}

// Repeats a step, one at a time, while the tab can be seen.
export async function keep(step, milliseconds) {
  if (document.hidden) await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  await step();
  setTimeout(() => keep(step, milliseconds), milliseconds);
}

export function tell(element, message) {
  // A screen reader would read the same message out again.
  if (element.textContent !== message) element.textContent = message;
  element.hidden = !message;
}
