"""The index of n-grams, against going through the tokens."""

import random
from array import array

from shardline_shard.sampling.repeats import NGrams


def test_it_bans_the_tokens_that_would_repeat_an_ngram():
    bans = 0
    for seed in range(200):
        pick = random.Random(seed)
        size, tokens = pick.randint(1, 7), pick.choices([0, 1, 262_143], k=pick.randint(1, 40))
        ngrams, first = NGrams(size, array("i", tokens)), len(tokens)
        for _ in range(20):
            seen = {tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1)}
            expected = {ngram[-1] for ngram in seen if list(ngram[:-1]) == tokens[len(tokens) - size + 1 :]}
            assert set(ngrams.banned()) == expected
            bans += len(expected)
            if len(tokens) > first and pick.random() < 0.3:
                tokens.pop()
                ngrams.pop()
            else:
                tokens.append(pick.randrange(2))
                ngrams.push(tokens[-1])
    assert bans > 1000
