"""What transformers computes in float32."""

import copy
import functools
import random

import torch
import transformers

# The float16 cache moves a logit by up to about 0.03, so closer rivals may swap places.
NEAR_TIE = 0.05


def random_tokens(length, seed=0):
    return random.Random(f"{seed}/{length}").choices(range(256), k=length)


class Oracle:
    def __init__(self, model):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float32, experts_implementation="eager"
        )

    @torch.inference_mode()
    def logits(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0]

    def assert_greedy(self, prompt, answer, near_tie=NEAR_TIE):
        """Each token is the best after those before it, or nearly ties with the best."""
        logits = self.logits([*prompt, *answer[:-1]])[len(prompt) - 1 :]
        shortfalls = logits.max(-1).values - logits[range(len(answer)), answer]
        assert shortfalls.max() < near_tie, f"after {len(prompt)} tokens: {shortfalls}"

    @functools.cache  # noqa: B019 - oracles last as long as the test run
    @torch.inference_mode()
    def writes(self, tokenizer, prompt, count, text, repetition_penalty=1.0):
        """Whether `count` greedy tokens can spell `text`, taking either side of any near tie."""
        penalise = transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty)

        def continues(answer, cache):
            spelt = tokenizer.decode(answer, skip_special_tokens=True)
            if len(answer) == count or not text.startswith(spelt.rstrip("\ufffd")):
                return spelt == text
            known = torch.tensor([[*prompt, *answer]])
            output = self.model(known[:, -1:] if answer else known, cache=cache)
            logits = penalise(known, output.logits[:, -1])[0]
            rivals = (logits > logits.max() - NEAR_TIE).nonzero()[:, 0].tolist()
            fork = copy.deepcopy if len(rivals) > 1 else lambda cache: cache
            return any(continues([*answer, x], fork(output.past_key_values)) for x in rivals)

        return continues([], None)
