"""Between text and token ids: the tokenizer, chat prompts, grammars, and the parsing of outputs."""
