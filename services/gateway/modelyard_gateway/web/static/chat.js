// The chat box on a submission's page.
import { ask } from "./asking.js";
import { Conversation } from "./conversation.js";

const card = document.getElementById("chat");
const conversation = new Conversation(card, async (chat) => {
  const reply = await (await ask(card.dataset.address, chat)).json();
  if (reply.reasoning_content) {
    const fold = conversation.show("reasoning", "").appendChild(document.createElement("details"));
    fold.append(Object.assign(document.createElement("summary"), { textContent: "Reasoning" }), reply.reasoning_content);
  }
  conversation.add("bot", reply.model_output);
  if (reply.dropped_input_tokens) conversation.show("aside", `The model did not see ${reply.dropped_input_tokens} tokens of the chat, which did not fit.`);
  if (reply.output_limit_lowered) conversation.show("aside", "The output limit was lowered to fit the context.");
  if (reply.degraded) conversation.show("aside", reply.degraded);
});
