// What the chat box and the arena share: a transcript, a composer, and giving a failed message back.
import { tell } from "./asking.js";

export class Conversation {
  history = [];
  isBusy = false;

  // `answer` gets the chat request, and resolves once it has shown what came back.
  constructor(card, answer, onRestart = () => {}) {
    [this.talk, this.problem, this.form] = [".talk", ".problem", "form"].map((part) => card.querySelector(part));
    this.input = this.form.elements.message;
    this.input.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.form.requestSubmit();
    });
    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.isBusy && this.input.value.trim()) this.#send(this.input.value, answer);
    });
    card.querySelector("[data-restart]").addEventListener("click", () => {
      if (this.isBusy) return;
      this.history = [];
      this.talk.replaceChildren();
      tell(this.problem, "");
      onRestart();
      this.input.focus();
    });
  }

  show(kind, text) {
    const line = this.talk.appendChild(Object.assign(document.createElement("li"), { className: kind, textContent: text }));
    this.talk.scrollTop = this.talk.scrollHeight;
    return line;
  }

  add(sender, message) {
    this.history.push({ sender, message });
    return this.show(sender, message);
  }

  async #send(message, answer) {
    this.isBusy = true;
    this.input.value = "";
    tell(this.problem, "");
    const said = this.add("user", message), waiting = this.show("waiting", "Writing…");
    try {
      await answer({ chat_history: this.history });
    } catch (error) {
      this.history.pop();
      said.remove();
      this.input.value ||= message;
      tell(this.problem, error.message);
    } finally {
      waiting.remove();
      this.isBusy = false;
    }
  }
}
