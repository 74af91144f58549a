"""Any server that speaks OpenAI's API, under a load."""
