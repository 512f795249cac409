// Asks both models of a comparison without leaving the page.
import { ask, pageIn, tell } from "./asking.js";

const card = document.getElementById("asking"), answers = document.getElementById("answers");
const form = card.querySelector("form"), problem = card.querySelector(".problem");
let asking;

form.elements.message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});

// The message stays in its box, so that it can be asked again. A new one takes the place of one that hangs.
form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (!form.elements.message.value.trim()) return;
  asking?.abort();
  const { signal } = (asking = new AbortController());
  tell(problem, "");
  answers.replaceChildren(Object.assign(document.createElement("p"), { className: "none", textContent: "Writing…" }));
  try {
    const page = await pageIn(await ask(form.action, new URLSearchParams(new FormData(form)), signal));
    if (!signal.aborted) answers.replaceChildren(...page.getElementById("answers").childNodes);
  } catch (error) {
    if (signal.aborted) return;
    answers.replaceChildren();
    tell(problem, error.message);
  }
});
