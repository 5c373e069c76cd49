"""Between text and token ids: chat templates, the vocabulary, detokenization and tool calls."""
