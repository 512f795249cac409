"""The form that submits a model: its inputs as text, what is pasted into it, and its sample chat. Pure."""
