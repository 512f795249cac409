// Requests to the gateway. A failed one throws an Error whose message can be shown.

export async function ask(address, body) {
  const headers = { "X-CSRF-Token": document.querySelector("meta[name=csrf]").content };
  const isRaw = body instanceof URLSearchParams || body instanceof Blob;
  const options = body === undefined ? {} : { method: "POST", body: isRaw ? body : JSON.stringify(body) };
  const response = await fetch(address, { headers, ...options }).catch(() => {
    throw new Error("The gateway does not answer.");
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw new Error(error ? `${error.message} ${error.hint}` : `The gateway answered ${response.status}.`);
}

export async function pageIn(response) {
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// Repeats a step, one at a time, while the tab can be seen.
export async function keep(step, milliseconds) {
  if (!document.hidden) await step();
  setTimeout(() => keep(step, milliseconds), milliseconds);
}

export function tell(element, message) {
  element.textContent = message;
  element.hidden = !message;
}
