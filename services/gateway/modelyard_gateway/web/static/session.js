// Who is signed in. Another tab can change that, and a key can be revoked, while this page stays open.

const tokenIn = (page) => page.querySelector("meta[name=csrf]").content;
const personIn = (page) => page.querySelector(".who span");
const signedOut = document.getElementById("signed-out"), someoneElse = document.getElementById("someone-else");

export const token = () => tokenIn(document);
export const person = () => personIn(document)?.textContent;
export const openedBy = person();

// Takes over the session for which the gateway has just rendered a page.
export function adopt(page) {
  signedOut.hidden = true;
  if (tokenIn(page) === token()) return;
  document.querySelector("meta[name=csrf]").content = tokenIn(page);
  for (const field of document.querySelectorAll("input[name=csrf]")) field.value = tokenIn(page);
  personIn(document).replaceWith(personIn(page).cloneNode(true));
  someoneElse.querySelector("strong").textContent = person();
  someoneElse.hidden = person() === openedBy;
}

export function end() {
  signedOut.hidden = false;
  someoneElse.hidden = true;
}

// Each page that loads tells the other tabs its session.
export function onChangeInAnotherTab(react) {
  const tabs = new BroadcastChannel("session");
  tabs.postMessage(token());
  if (openedBy) tabs.onmessage = ({ data }) => data !== token() && react();
}

// On the window, so that a form's own script comes first.
addEventListener("submit", (event) => {
  if (event.target.matches(".who")) return sessionStorage.clear();
  if (!openedBy || signedOut.hidden || event.defaultPrevented || event.target.method !== "post") return;
  // The gateway's refusal would replace the page, and with it what was typed.
  event.preventDefault();
  signedOut.querySelector("a").focus();
});
