"""What each default of the built-in encoder is worth in a short run on small data.

Each row changes one thing, trains for two epochs on the 200-token retail file, and guesses the
same 3,000 validation events, one hidden at a time. Figures are means over the seeds.
"""

import pandas as pd
from common import fit_quietly, hardware, parser, read_retail, retail_loaders

from mltrain.all import masked_learner

NO_SHORTCUTS = {"neighbour_mixing": False, "repeat_bias": False}
VARIANTS = {
    "defaults": {},
    "no repeat bias": {"config": {"repeat_bias": False}},
    "no neighbour mixing": {"config": {"neighbour_mixing": False}},
    "no rotary positions": {"config": {"rotary": False}},
    "no distance bias": {"config": {"distance_bias": False}},
    "no shortcuts": {"config": NO_SHORTCUTS},
    "no shortcuts, rotary only": {"config": NO_SHORTCUTS | {"distance_bias": False}},
    "no shortcuts, distance bias only": {"config": NO_SHORTCUTS | {"rotary": False}},
    "embedding std 0.02": {"config": {"init_std": 0.02}},
    "embedding std 0.15": {"config": {"init_std": 0.15}},
    "15% masked": {"p": 0.15},
    "50% masked": {"p": 0.5},
}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--seeds", type=int, default=2)
    args = options.parse_args()
    dls, rows = retail_loaders(read_retail(args.data, "events_top200")), {}
    for name, settings in VARIANTS.items():
        learners = [masked_learner(dls, seed=seed, **settings) for seed in range(args.seeds)]
        tables = [fit_quietly(learn, 2).compare_baselines(3000) for learn in learners]
        runs = pd.DataFrame([table.loc["model"] for table in tables])
        spread = runs["cross-entropy"].max() - runs["cross-entropy"].min()
        rows[name] = {**runs.mean(), "cross-entropy range": spread}
    print(pd.concat([pd.DataFrame(rows).T, tables[0][1:]]).round(3).to_string())
    print(hardware(learners[0]))
