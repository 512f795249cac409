// What the chat box and the arena share: a transcript and a composer, which the tab keeps when the page is left.
import { tell } from "./asking.js";
import { openedBy } from "./session.js";

export const element = (tag, className, textContent = "") => Object.assign(document.createElement(tag), { className, textContent });

export class Conversation {
  // Each has a `kind` and mostly a `text`. Those with a `sender` are what the model is sent.
  lines = [];
  #sending = null;
  #request = null;

  // `answer(chat, signal)` gives the lines that answer a chat. `draw(line)` may give a line's element.
  // `obstacle()` may say why no message can be sent yet. `onChange()` is called once the lines have been drawn.
  constructor(card, { answer, draw, obstacle = () => "", onChange = () => {} }) {
    Object.assign(this, { answer, draw, obstacle, onChange, storedAs: `${card.dataset.address} ${openedBy}` });
    [this.talk, this.problem, this.form] = [".talk", ".problem", "form"].map((part) => card.querySelector(part));
    this.input = this.form.elements.message;
    this.input.addEventListener("input", () => this.#store());
    this.input.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.form.requestSubmit();
    });
    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#request || !this.input.value.trim()) return;
      tell(this.problem, this.obstacle());
      if (!this.obstacle()) this.#send(this.input.value);
    });
    card.querySelector("[data-restart]").addEventListener("click", () => this.#restart());
  }

  // Shows what the tab has kept.
  resume() {
    const { lines = [], sending, draft = "" } = JSON.parse(sessionStorage.getItem(this.storedAs) ?? "{}");
    this.input.value ||= draft;
    this.add(...lines);
    if (sending) this.#giveBack(sending);
  }

  add(...lines) {
    this.lines.push(...lines);
    this.talk.append(...lines.map((line) => this.draw(line) ?? element("li", line.kind, line.text)));
    this.talk.scrollTop = this.talk.scrollHeight;
    this.#store();
    this.onChange();
  }

  replaceLast(line) {
    this.lines.pop();
    this.talk.lastElementChild.remove();
    this.add(line);
  }

  // Runs one request at a time, and shows why it failed. It gives nothing if the person has started over meanwhile.
  async request(work) {
    if (this.#request) return {};
    const { signal } = (this.#request = new AbortController());
    tell(this.problem, "");
    const outcome = await work(signal).then((result) => ({ result }), (error) => ({ error }));
    if (signal.aborted) return {};
    this.#request = null;
    if (outcome.error) tell(this.problem, outcome.error.message);
    return outcome;
  }

  async #send(text) {
    const said = { kind: "user", sender: "user", text }, waiting = [element("li", "user", text), element("li", "waiting", "Writing…")];
    const history = [...this.lines, said].filter((line) => line.sender).map((line) => ({ sender: line.sender, message: line.text }));
    this.#sending = text;
    this.input.value = "";
    this.input.focus();
    this.talk.append(...waiting);
    this.talk.scrollTop = this.talk.scrollHeight;
    this.#store();
    const { result, error } = await this.request((signal) => this.answer({ chat_history: history }, signal));
    if (!result && !error) return;
    this.#sending = null;
    waiting.forEach((line) => line.remove());
    if (result) this.add(said, ...result);
    else this.#giveBack(text);
  }

  // A message without an answer returns to the composer, unless the next one is there already.
  #giveBack(text) {
    if (this.input.value) return this.add({ kind: "user unanswered", text });
    this.input.value = text;
    this.#store();
  }

  #restart() {
    this.#request?.abort();
    this.#request = this.#sending = null;
    this.lines = [];
    this.talk.replaceChildren();
    tell(this.problem, "");
    this.add();
    this.input.focus();
  }

  #store() {
    try {
      sessionStorage.setItem(this.storedAs, JSON.stringify({ lines: this.lines, sending: this.#sending, draft: this.input.value }));
    } catch {
      // The tab's storage is full. An older copy must not come back as if it were the whole conversation.
      sessionStorage.removeItem(this.storedAs);
    }
  }
}
