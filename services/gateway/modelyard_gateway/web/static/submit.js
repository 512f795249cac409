// Sends the form without leaving it, so that no failure loses what was typed, and keeps the preview current.
import { ask, pageIn, tell } from "./asking.js";
import { showAsRows } from "./lists.js";

const form = () => document.getElementById("submission");
const inputs = () => form().elements;
const fields = (submitter) => new URLSearchParams(new FormData(form(), submitter));
let typing, saving;

// What the person has entered, by input.
function entries() {
  const named = [...inputs()].filter(({ name }) => name && !["csrf", "once", "action"].includes(name));
  return Object.fromEntries(named.map((input) => [input.name, input.type === "checkbox" ? input.checked : input.value]));
}

function enter(values) {
  for (const [name, value] of Object.entries(values)) {
    const input = inputs()[name], key = input?.type === "checkbox" ? "checked" : "value";
    if (!input || input[key] === value) continue;
    input[key] = value;
    input.closest("details")?.setAttribute("open", "");
    if (input.dataset.list) showList(input);
  }
}

// The browser keeps this with the page's place in its history, so Back finds it. Tokens stay out of it.
function saveDraft() {
  const { hf_auth_token, pasted, ...draft } = entries();
  saving = clearTimeout(saving);
  history.replaceState({ draft }, "");
}

document.addEventListener("submit", async (event) => {
  if (event.target !== form()) return;
  event.preventDefault();
  if (form().ariaBusy === "true") return;
  const body = fields(event.submitter), sent = entries();
  const button = form().querySelector(`[data-busy][value=${body.get("action")}]`), label = button.textContent;
  form().ariaBusy = "true";
  button.textContent = button.dataset.busy;
  saveDraft();
  try {
    const response = await ask(form().getAttribute("action"), body);
    if (response.redirected) {
      // Back may show this very page again, and what is sent from it then is another submission.
      inputs().once.value += "+";
      return location.assign(response.url);
    }
    const fresh = (await pageIn(response)).getElementById("submission");
    // An inspection takes a while, and the person may have typed on.
    const typedOn = Object.entries(entries()).filter(([name, value]) => value !== sent[name]);
    form().replaceWith(fresh);
    start(Object.fromEntries(typedOn));
    saveDraft();
    (fresh.querySelector("[aria-invalid]:not([hidden])") ?? document.getElementById("outcome")).focus();
  } catch (error) {
    tell(document.getElementById("form-problem"), error.message);
  } finally {
    form().ariaBusy = null;
    button.textContent = label;
  }
});

// These three do while someone types what web/form/defaults.py does when the form is sent.
const own = () => JSON.parse(inputs().own.value || "{}");

function hints() {
  const { preset, formatter } = inputs(), usual = JSON.parse(form().dataset.hints)[preset.value];
  return preset.value || formatter.value !== "auto" ? usual : { ...usual, stopping_words: "", ...own() };
}

function chooseFormatter(choice) {
  const { formatter, shown, preset, stopping } = inputs();
  if (choice === "custom" && shown.value === "auto" && !preset.value) {
    const isOpen = (name) => inputs()[name].closest("#sampling") && !(name === "stopping_words" ? stopping.value : inputs()[name].value);
    const kept = Object.fromEntries(Object.entries(own()).filter(([name]) => isOpen(name)));
    enter("stopping_words" in kept ? { ...kept, stopping: "listed" } : kept);
  }
  formatter.value = shown.value = choice;
  if (choice === "custom") document.getElementById("templates").open = true;
  const templates = JSON.parse(formatter.selectedOptions[0].dataset.templates ?? "{}");
  for (const [name, value] of Object.entries(templates)) inputs()[name].value = value;
}

function showHints() {
  const texts = hints();
  for (const input of form().querySelectorAll("#sampling input[name]")) input.placeholder = texts[input.name];
}

function showList(area) {
  // A word is added to those that are in effect, and does not replace them.
  showAsRows(area, () => (area === inputs().stopping_words && !inputs().stopping.value ? hints().stopping_words : ""));
}

// After a change to one of these, the exact prompt of an earlier inspection no longer holds.
const IN_THE_PROMPT = [
  ...["model_repo", "revision", "base_repo", "base_revision", "formatter", "chat_template_kwargs", "preset"],
  ...["max_input_tokens", "max_output_tokens", "max_context_tokens", "overflow"],
];
document.addEventListener("input", ({ target }) => {
  if (target.form !== form() || !target.name || target.name === "pasted") return;
  const isTemplate = target.closest("#templates");
  if (isTemplate || target.name === "formatter") chooseFormatter(isTemplate ? "custom" : target.value);
  if (target.name === "stopping_words") enter({ stopping: "listed" });
  if (target.name === "stopping") enter({ stopping_words: target.value ? hints().stopping_words : "" });
  if (["model_repo", "revision", "base_repo", "base_revision"].includes(target.name)) enter({ same_revision: false });
  if (isTemplate || IN_THE_PROMPT.includes(target.name)) sketchSoon();
  showHints();
  withdrawVerdict();
  saving ??= setTimeout(saveDraft, 400);
});

function withdrawVerdict() {
  const verdict = document.getElementById("verdict");
  if (verdict) tell(document.getElementById("notice"), "The form has changed since it was inspected.");
  verdict?.remove();
}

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

// Takes over a form that the gateway has rendered, with what was entered since.
function start(newer) {
  form().querySelectorAll("[data-list]").forEach(showList);
  // A sketch that is still on its way must not replace the exact prompt.
  typing = clearTimeout(typing);
  if (!Object.keys(newer).length) return;
  enter(newer);
  showHints();
  withdrawVerdict();
  sketchSoon();
}

const cameBack = performance.getEntriesByType("navigation")[0]?.type === "back_forward";
start((cameBack && history.state?.draft) || {});
saveDraft();
