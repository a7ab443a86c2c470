"""OpenAI's graders, read from their JSON and run here."""
