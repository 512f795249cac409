"""The OpenAI clients that people use, against a stack that serves a real model."""
