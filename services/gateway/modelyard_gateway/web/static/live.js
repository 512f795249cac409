// Keeps each [data-live] part of the page as the gateway renders it now, and applies filters as they are typed.
import { ask, keep, pageIn, tell } from "./asking.js";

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

async function refresh() {
  const address = location.href;
  try {
    const page = await pageIn(await ask(address));
    if (address !== location.href) return;
    for (const part of parts) {
      const fresh = page.getElementById(part.id);
      if (part.dataset.live === "hidden") part.hidden = fresh.hidden;
      else patch(part, fresh);
    }
    tell(stale, "");
  } catch (error) {
    tell(stale, `This page is not being updated. ${error.message}`);
  }
}

// A part that will not change again comes back without its mark.
const isLive = () => parts.some((part) => "live" in part.dataset);
if (parts.length) setTimeout(() => keep(() => isLive() && refresh(), 1500), 1500);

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
