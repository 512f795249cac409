// A battle: two replies, a vote by mouse or key, and then the names.
import { TIMEOUT, ask } from "./asking.js";
import { Conversation, element } from "./conversation.js";
import "./vote.js";

// Milliseconds before the keys vote. Whoever types sooner than this has not seen the replies yet.
const REACTION_TIME = 400;
const card = document.getElementById("arena"), duel = card.querySelector(".duel");
const sides = [...duel.querySelectorAll("[data-side]")];
const obstacle = () => (openBattle() ? "Choose a reply first. Your message stays here." : "");
const conversation = new Conversation(card, { answer, draw, obstacle, onChange }), { input } = conversation;
let handover;

function openBattle() {
  const last = conversation.lines.at(-1);
  return last?.kind === "open" ? last.battle : null;
}

async function answer(chat, signal) {
  return [{ kind: "open", battle: await (await ask(card.dataset.address, chat, signal)).json() }];
}

// An open battle is shown below the transcript, with its buttons.
function draw({ kind, battle, names, winner }) {
  if (!battle) return null;
  const line = Object.assign(element("li", kind), { hidden: kind === "open" });
  for (const side of line.hidden ? [] : sides) {
    const shown = line.appendChild(side.cloneNode(true)), place = side.dataset.side;
    shown.querySelector("p").textContent = battle[place];
    shown.querySelector(".id").textContent = names?.[place] ?? "not counted";
    shown.classList.toggle("chosen", winner === place);
  }
  return line;
}

function onChange() {
  const battle = openBattle();
  duel.hidden = !battle;
  clearTimeout(handover);
  if (!battle) return;
  for (const side of sides) side.querySelector("p").textContent = battle[side.dataset.side];
  duel.scrollIntoView({ block: "nearest" });
  handover = setTimeout(() => input.value || duel.focus(), REACTION_TIME);
}

async function vote(winner) {
  const battle = openBattle();
  const { result: names, error } = await conversation.request(async (signal) => {
    const limited = AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT)]);
    return (await ask(`/ui/arena/battles/${battle.battle_id}/vote`, { winner }, limited)).json();
  });
  // A battle that has expired, or has a vote from a copy of this tab, must not hold up the conversation.
  if (!names && ![404, 409].includes(error?.status)) return;
  conversation.replaceLast({ kind: "duel", sender: "bot", text: battle[winner === "right" ? "right" : "left"], battle, names, winner });
  input.focus();
}

for (const button of duel.querySelectorAll("[data-winner]")) button.addEventListener("click", () => vote(button.dataset.winner));
input.addEventListener("input", () => clearTimeout(handover));
input.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && openBattle() && duel.focus());
// Text goes to the composer, so that a digit later in it is no vote. The keys that vote have been taken by now.
addEventListener("keydown", (event) => {
  const isText = /^(\S|Dead|Process)$/u.test(event.key) && !(event.defaultPrevented || event.repeat || event.ctrlKey || event.metaKey);
  if (isText) input.focus();
});
conversation.resume();
