"""Between text and token ids: the tokenizer, prompt formats, and the text of a growing answer."""
