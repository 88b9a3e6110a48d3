"""Our RNA model, its tokenizer, and mRNA2vec's encoder as a teacher. Importing this package must not load torch."""
