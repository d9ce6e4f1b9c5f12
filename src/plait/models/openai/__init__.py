"""OpenAI's two APIs, chat completions and Responses, as it and the servers that copy it speak them."""
