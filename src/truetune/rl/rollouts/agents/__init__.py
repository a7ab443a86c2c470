"""Training the user's own agent, which calls the model through OpenAI's API."""
