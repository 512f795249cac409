// Keeps each [data-live] part of the page as the gateway renders it now, and applies filters as they are typed.
import { NO_ANSWER, PACE, checkSession, keep, tell, update } from "./asking.js";
import { onChangeInAnotherTab, openedBy } from "./session.js";

// Both in milliseconds. A late answer is still waited for, but the page says that it is late.
const LATE = 5000, SESSION_PACE = 5000;

// In place, so that focus, selected text and open folds survive.
function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) return old.replaceWith(fresh);
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.isEqualNode(fresh)) return;
  for (const name of old.getAttributeNames()) if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const olds = [...old.childNodes], news = [...fresh.childNodes];
  news.forEach((child, place) => (olds[place] ? patch(olds[place], child) : old.append(child)));
  olds.slice(news.length).forEach((child) => child.remove());
}

const parts = [...document.querySelectorAll("[data-live]")];
const stale = document.getElementById("stale");
// A part that will not change again comes back without its mark.
const isLive = () => parts.some((part) => "live" in part.dataset);
let updated = new Date();

async function updateParts() {
  const address = location.href, page = await update(address);
  if (address !== location.href) return;
  for (const part of parts) {
    const fresh = page.getElementById(part.id);
    if (part.dataset.live === "hidden") part.hidden = fresh.hidden;
    else patch(part, fresh);
  }
  updated = new Date();
}

function warn(cause) {
  const time = updated.toLocaleTimeString([], { hourCycle: "h23" });
  tell(stale, isLive() ? `This page has not been updated since ${time}. ${cause}` : cause);
}

async function refresh() {
  const late = setTimeout(warn, LATE, NO_ANSWER);
  try {
    await (isLive() ? updateParts() : checkSession());
    tell(stale, "");
  } catch (error) {
    // The end of a session has a banner of its own.
    if (error.status === 401) tell(stale, "");
    else warn(error.message);
  } finally {
    clearTimeout(late);
  }
}

const pace = isLive() ? PACE : SESSION_PACE;
if (openedBy) setTimeout(() => keep(refresh, pace), pace);
// If this fails, so does the next refresh, which says why.
onChangeInAnotherTab(() => checkSession().catch(() => {}));

const filters = document.querySelector("[data-filters]");
let typing;
filters?.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => filters.requestSubmit(), 200);
});
filters?.addEventListener("submit", (event) => {
  event.preventDefault();
  const query = String(new URLSearchParams([...new FormData(filters)].filter(([, value]) => value)));
  history.replaceState(null, "", query ? `?${query}` : location.pathname);
  parts.forEach((part) => part.setAttribute("aria-busy", "true"));
  refresh();
});
