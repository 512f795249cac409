// A battle: two replies, a vote by mouse or key, and then the names.
import { ask, tell } from "./asking.js";
import { Conversation } from "./conversation.js";

const KEYS = { 1: "left", ArrowLeft: "left", 0: "tie", 2: "right", ArrowRight: "right" };
const card = document.getElementById("arena");
const duel = card.querySelector(".duel"), votes = duel.querySelector(".votes");
const sides = [...duel.querySelectorAll("[data-side]")];
let battle = null;

const conversation = new Conversation(card, start, () => offer(null));

function offer(open) {
  battle = open;
  duel.hidden = !open;
  for (const control of conversation.form.querySelectorAll("textarea, .primary")) control.disabled = Boolean(open);
}

async function start(chat) {
  offer(await (await ask("/ui/arena/chat", chat)).json());
  for (const side of sides) side.querySelector("p").textContent = battle[side.dataset.side];
  duel.focus();
}

async function vote(winner) {
  if (!battle || conversation.isBusy) return;
  conversation.isBusy = true;
  try {
    const outcome = await (await ask(`/ui/arena/battles/${battle.battle_id}/vote`, { winner })).json();
    conversation.history.push({ sender: "bot", message: battle[winner === "right" ? "right" : "left"] });
    const line = conversation.show("duel", "");
    for (const side of sides) {
      const shown = line.appendChild(side.cloneNode(true));
      shown.querySelector(".id").textContent = outcome[side.dataset.side];
      shown.classList.toggle("chosen", winner === side.dataset.side);
    }
    offer(null);
    tell(conversation.problem, "");
    conversation.input.focus();
  } catch (error) {
    tell(conversation.problem, error.message);
  } finally {
    conversation.isBusy = false;
  }
}

votes.addEventListener("click", ({ target }) => target.closest("button") && vote(target.closest("button").dataset.winner));
document.addEventListener("keydown", (event) => {
  if (!battle || !KEYS[event.key] || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  vote(KEYS[event.key]);
});
