"""Batch scoring inside Ray Data. `on_ray.py` runs this on its cluster, and `test_ray.py` judges."""

from pathlib import Path

import pandas as pd
import pyarrow as pa

from mltrain.data.simulate import simulate_shoppers
from mltrain.inference import predict_on_ray
from mltrain.tuning.ray_start import running_ray

SAVED = Path(__file__).parent / "saved"
ASKED = {  # The folder, the table, the keywords, and the method that one process would call
    "outcome": ("models-v2/outcome", "events", {}, "predict"),
    "texts": ("models-v1/words", "texts", {}, "embed"),
}


def tables():
    """Events in no order, of which one has no id and one alone says when the data ends; texts."""
    events = simulate_shoppers(24)[["customer_id", "token", "time", "amount"]]
    events = events.groupby("customer_id").head(10).sample(frac=1, random_state=0)
    events = events.reset_index(drop=True).astype({"customer_id": "Int64"})
    events.loc[0, "customer_id"] = None
    events.loc[1, "time"] = events["time"].max() + pd.Timedelta(days=30)
    texts = pd.DataFrame({"line": range(3), "text": ["the plot was dull", "the plot", "dull"]})
    return {"events": events, "texts": texts}


def answer_on_a_cluster(address):
    """Write each of the answers to a folder of its name."""
    with running_ray(address) as ray:
        for name, (folder, table, options, _) in ASKED.items():
            # Each id is in several blocks. `read_parquet` would start eight more processes.
            blocks = [rows for _, rows in tables()[table].groupby(lambda row: row % 3)]
            dataset = ray.data.from_arrow([pa.table(x.reset_index(drop=True)) for x in blocks])
            answers = predict_on_ray(SAVED / folder, dataset, part_rows=90, **options)
            answers.write_parquet(str(Path(f"answers/{name}").resolve()))
