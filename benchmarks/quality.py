"""Quality on real data, with default settings, beside simple baselines and a peer.

The exit status is 1 if any of the runs misses its mark.
"""

import sys

import anomalies
import outcomes
import physionet
import pretraining
import sequences
import texts
from common import parser

RUNS = {
    "retail": pretraining.retail,
    "retail-baskets": pretraining.retail_baskets,
    "outcomes": outcomes.outcomes,
    "physionet": physionet.physionet,
    "hdfs": anomalies.hdfs,
    "dna": sequences.dna,
    "vowels": sequences.vowels,
    "tweets-gem": texts.tweets_gem,
    "tweets-peer": texts.tweets_peer,
    "entities": texts.entities,
    "questions": texts.questions,
}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", default=list(RUNS), choices=list(RUNS))
    args, missed = options.parse_args(), []
    for name in args.only:
        print(f"== {name}", flush=True)
        missed += [] if RUNS[name](args.data) else [name]
    sys.exit(f"Missed the mark: {', '.join(missed)}" if missed else 0)
