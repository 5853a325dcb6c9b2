"""Read a tokenizer's files, whichever way they were saved."""
