// The chat box on a submission's page.
import { ask } from "./asking.js";
import { Conversation, element } from "./conversation.js";

const card = document.getElementById("chat");

async function answer(chat, signal) {
  const reply = await (await ask(card.dataset.address, chat, signal)).json();
  const asides = [
    reply.dropped_input_tokens && `The model did not see ${reply.dropped_input_tokens} tokens of the chat, which did not fit.`,
    reply.output_limit_lowered && "The output limit was lowered to fit the context.",
    reply.degraded,
  ];
  return [
    ...(reply.reasoning_content ? [{ kind: "reasoning", text: reply.reasoning_content }] : []),
    { kind: "bot", sender: "bot", text: reply.model_output },
    ...asides.filter(Boolean).map((text) => ({ kind: "aside", text })),
  ];
}

function draw({ kind, text }) {
  if (kind !== "reasoning") return null;
  const line = element("li", kind);
  line.appendChild(element("details", "")).append(element("summary", "", "Reasoning"), text);
  return line;
}

new Conversation(card, { answer, draw }).resume();
