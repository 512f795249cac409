"""Has a model write a reply, and takes the reply apart into reasoning, answer and tool calls."""
