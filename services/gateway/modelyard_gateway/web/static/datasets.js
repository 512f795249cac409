// Sends the chosen file as a dataset, and says what became of its rows.
import { ask, tell } from "./asking.js";

const form = document.getElementById("upload");
const { file, name, skip_bad_rows: skip } = form.elements;
const problem = form.querySelector("[role=alert]"), notice = form.querySelector("[role=status]");

function report({ name, rows, replaced, reading }) {
  const leftOut = [[reading.duplicates, "Repeated rows"], [reading.bad_rows, "Bad rows"], [reading.first_turn_only, "Later turns of rows"]];
  return [
    `${name} is ${replaced ? "replaced" : "stored"}. Conversations: ${rows.toLocaleString("en")}.`,
    ...leftOut.filter(([count]) => count).map(([count, what]) => `${what} that were left out: ${count.toLocaleString("en")}.`),
  ].join(" ");
}

file.addEventListener("change", () => {
  name.value ||= file.files[0]?.name.replace(/\.[^.]*$/, "").replace(/[^\w.-]+/g, "-").replace(/^[_.-]+/, "") ?? "";
});

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const [chosen] = file.files, button = form.querySelector("button");
  // A browser cannot read the refusal of a body that it is still sending.
  if (chosen.size > Number(file.dataset.limit)) return tell(problem, file.dataset.tooLarge);
  const held = [...document.querySelectorAll("[data-own]")].map((row) => row.dataset.own);
  if (held.includes(name.value) && !form.elements.replace.checked) {
    return tell(problem, `You have a dataset named ${name.value}. Choose another name, or allow it to be replaced.`);
  }
  const query = new URLSearchParams({ name: name.value, filename: chosen.name, skip_bad_rows: skip.checked });
  button.disabled = true;
  tell(problem, "");
  tell(notice, "Sending and reading the file…");
  try {
    tell(notice, report(await (await ask(`/ui/datasets?${query}`, chosen)).json()));
    form.reset();
  } catch (error) {
    tell(notice, "");
    tell(problem, error.message);
  } finally {
    button.disabled = false;
  }
});
