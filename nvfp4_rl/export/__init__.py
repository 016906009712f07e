"""From a run to a checkpoint that transformers, vLLM or SGLang can load."""
