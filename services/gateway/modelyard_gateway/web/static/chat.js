// The chat box on a submission's page.
import { ask } from "./asking.js";
import { Conversation } from "./conversation.js";

const card = document.getElementById("chat");
const conversation = new Conversation(card, async (chat) => {
  const reply = await (await ask(card.dataset.address, chat)).json();
  conversation.add("bot", reply.model_output);
  if (reply.degraded) conversation.show("aside", reply.degraded);
});
