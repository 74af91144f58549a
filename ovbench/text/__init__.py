"""Text, chats and prompts, and their tokens."""
