"""Have vLLM answer the problems of one of our evaluations, from an export. Run this in vLLM's own environment."""

import argparse
import json
from pathlib import Path
from statistics import mean

import vllm


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vllm_exports", description=__doc__)
    parser.add_argument("export", help="of a run with the `exact` reward and no chat template, as the quickstart is")
    parser.add_argument("responses", type=Path, help="the file that `nvfp4-rl eval` has saved")
    arguments = parser.parse_args()
    ours = [json.loads(line) for line in arguments.responses.read_text().splitlines()]
    llm = vllm.LLM(
        arguments.export,
        generation_config="vllm",  # as in the command that `export` prints
        # These only let it start at once, and beside other work.
        enforce_eager=True,
        kv_cache_memory_bytes=1 << 28,
        gpu_memory_utilization=0.01,
        language_model_only=True,
        gdn_prefill_backend="triton",
        max_num_seqs=64,
    )
    greedy = vllm.SamplingParams(temperature=0, max_tokens=max(row["tokens"] for row in ours))
    outputs = llm.generate([row["prompt"] for row in ours], greedy, use_tqdm=False)
    pairs = [(output.outputs[0].text, row) for output, row in zip(outputs, ours, strict=True)]
    result = {
        "problems": len(ours),
        "our accuracy": mean(row["reward"] for row in ours),
        "vLLM's accuracy": mean(text == row["answer"] for text, row in pairs),
        "same responses": mean(text == row["response"] for text, row in pairs),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
