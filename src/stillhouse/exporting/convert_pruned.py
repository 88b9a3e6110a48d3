"""A script: `convert_pruned.py WHOLE CONVERTER ARGUMENTS...` runs llama.cpp's converter on a pruned vocabulary.

The converter knows a pre-tokenizer by the ids that it gives to a test text. Pruning moves the ids and leaves the
pre-tokenizer as it was, so that one question is put to the whole tokenizer, in the folder WHOLE.
"""

import runpy
import sys

if __name__ == "__main__":
    from transformers import AutoTokenizer

    whole = AutoTokenizer.from_pretrained(sys.argv[1])
    sys.argv = sys.argv[2:]
    converter = runpy.run_path(sys.argv[0])
    recognise = converter["TextModel"].get_vocab_base_pre
    converter["TextModel"].get_vocab_base_pre = lambda model, _: recognise(model, whole)
    converter["main"]()
