"""From generated token ids to text, thoughts and tool calls, a token at a time."""
