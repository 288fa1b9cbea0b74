"""generate.py OPTIONS PROMPTS, both in JSON: writes what vLLM generates to answersRANK.json."""

import json
import os
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    options, prompts = map(json.loads, sys.argv[1:3])
    greedy = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, logprobs=0)
    answers = LLM(**options).generate([{"prompt_token_ids": ids} for ids in prompts], greedy)
    result = [
        {
            "tokens": list(output.token_ids),
            "logprobs": [
                step[token].logprob
                for token, step in zip(output.token_ids, output.logprobs, strict=True)
            ],
        }
        for answer in answers
        for output in answer.outputs
    ]
    Path(f"answers{os.environ.get('RANK', 0)}.json").write_text(json.dumps(result))
