"""A short race against `Trainer` that needs no data, network or hub model. Prints Markdown."""

from functools import partial

from contenders import MADE_UP_LENGTH, mltrain_masked, trainer_masked
from race import DEVICE, PRECISION, device_name, race

MODELS = {"bert": "BERT, 4 layers of 256", "bert-base": "BERT-base"}


def main() -> None:
    on_cpu = DEVICE.type == "cpu"
    rows = f"made-up rows of up to {MADE_UP_LENGTH} tokens"
    print(f"{device_name()}. Masked pre-training on {rows}, 32 a batch.")
    print("\n| Model | Loop | Tokens a second: median (lowest, highest) | mltrain is | GB |")
    print("| --- | --- | --- | --- | --- |", flush=True)
    for kind in MODELS if DEVICE.type == "cuda" else ["bert"]:
        work = dict(data=None, corpus="made-up", kind=kind)
        contenders = {
            f"mltrain, {PRECISION}": partial(mltrain_masked, **work),
            f"Trainer, {PRECISION}, grouped by length": partial(trainer_masked, **work, tuned=True),
            "Trainer's defaults": partial(trainer_masked, **work, tuned=False),
        }
        results = race(contenders, 1 if on_cpu else 9)
        ours = next(iter(results.values())).speed
        for name, result in results.items():
            speed = f"{result.speed:,.0f} ({min(result.speeds):,.0f}, {max(result.speeds):,.0f})"
            cells = [speed, f"{ours / result.speed:.2f}x", f"{result.memory / 1e9:.2f}"]
            print("|", " | ".join([MODELS[kind], name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
