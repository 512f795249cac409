// Sends the form without leaving it, so that no failure loses what was typed, and keeps the preview current.
import { ask, pageIn, tell } from "./asking.js";

const form = () => document.getElementById("submission");
const fields = (submitter) => new URLSearchParams(new FormData(form(), submitter));
let typing;

document.addEventListener("submit", async (event) => {
  if (event.target !== form()) return;
  event.preventDefault();
  if (form().ariaBusy === "true") return;
  const body = fields(event.submitter);
  const button = form().querySelector(`[data-busy][value=${body.get("action")}]`), label = button.textContent;
  form().ariaBusy = "true";
  button.textContent = button.dataset.busy;
  try {
    const response = await ask(form().getAttribute("action"), body);
    if (response.redirected) return location.assign(response.url);
    const fresh = (await pageIn(response)).getElementById("submission");
    // An inspection takes a while, and the person may have typed on.
    const typedOn = [...fields()].filter(([name, value]) => value !== body.get(name) && fresh.elements[name]);
    for (const [name, value] of typedOn) fresh.elements[name].value = value;
    form().replaceWith(fresh);
    // A sketch that is still on its way must not replace the exact prompt, unless that is out of date already.
    if (typedOn.length) sketchSoon();
    else typing = clearTimeout(typing);
    (fresh.querySelector("[aria-invalid]") ?? document.getElementById("outcome")).focus();
  } catch (error) {
    tell(document.getElementById("form-problem"), error.message);
  } finally {
    form().ariaBusy = null;
    button.textContent = label;
  }
});

// A preset has defaults of its own, so the usual ones make way for it. What the person has typed stays.
function leaveToPreset(preset) {
  const usual = JSON.parse(preset.closest("[data-left-to-preset]").dataset.leftToPreset);
  for (const [name, value] of Object.entries(usual)) {
    const input = form().elements[name];
    if (input.value === (preset.value ? value : "")) input.value = preset.value ? "" : value;
  }
}

// After a change to one of these, the exact prompt of an earlier inspection no longer holds.
const IN_THE_PROMPT = ["model_repo", "revision", "base_repo", "base_revision", "chat_template_kwargs", "max_input_tokens", "max_context_tokens"];
document.addEventListener("input", ({ target }) => {
  const { formatter, preset } = form().elements;
  if (target === preset) leaveToPreset(preset);
  else if (target === formatter) {
    const templates = JSON.parse(formatter.selectedOptions[0].dataset.templates ?? "{}");
    for (const [name, value] of Object.entries(templates)) form().elements[name].value = value;
    if (formatter.value === "custom") document.getElementById("templates").open = true;
  } else if (target.closest("#templates")) formatter.value = "custom";
  else if (!IN_THE_PROMPT.includes(target.name)) return;
  sketchSoon();
});

function sketchSoon() {
  clearTimeout(typing);
  const turn = (typing = setTimeout(async () => {
    try {
      const page = await pageIn(await ask("/ui/preview", fields()));
      if (turn === typing) document.getElementById("preview").replaceWith(page.getElementById("preview"));
    } catch (error) {
      tell(document.getElementById("preview"), error.message);
    }
  }, 150));
}
