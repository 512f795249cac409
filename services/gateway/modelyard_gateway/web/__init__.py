"""The web pages: rendered here, with a little script in `static`. They do what the API does, by the same roles."""
