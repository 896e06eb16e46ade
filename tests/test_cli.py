import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from mltrain.all import load_pretrained
from mltrain.cli import _loaders, _parser, main


@pytest.mark.slow
def test_the_installed_command_runs_on_simulated_shoppers():
    command = [Path(sys.executable).with_name("mltrain"), "--epochs", "1", "--out", "my model"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not done.stderr and "█" not in done.stdout
    assert all(word in done.stdout for word in ("valid_loss", "neighbours", "guess:", "truth:"))
    assert all(plt.imread(f"my model/{name}.png").std() > 0 for name in ("lr_find", "loss"))
    assert load_pretrained("my model").fill_mask(["pasta", None])["token"].nunique() == 5


@pytest.mark.slow
@pytest.mark.parametrize("roles", ["--token-col token --time-col time", "--static-cols segment"])
def test_a_file_with_or_without_tokens(shoppers, capsys, roles):
    shoppers[:800].assign(double=shoppers["amount"] * 2).to_csv("events.csv", index=False)
    assert (
        main(
            f"events.csv --id-col customer_id {roles} --value-cols amount,double --epochs 2".split()
        )
        == 0
    )
    assert "double error" in capsys.readouterr().out
    assert len(load_pretrained("mltrain-model").score("events.csv")) == 800


@pytest.mark.slow
def test_a_genome_is_read_as_letters(capsys):
    Path("a.fasta").write_text(">one\n" + "ACGTT\n" * 80)
    assert main(["a.fasta", "--epochs", "1"]) == 0
    assert "last 10%" in capsys.readouterr().err
    assert sorted(load_pretrained("mltrain-model").fill_mask("AC[MASK]")["token"]) == list("ACGT")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("events.csv", "has: customer_id, time, token"),
        ("events.csv --id-col customer --token-col token", "Did you mean 'customer_id'"),
        ("events.csv --id-col customer_id --token-col token --epochs 0", "--epochs=0"),
        ("events.csv --id-col customer_id --token-col token --out events.csv", "events.csv"),
        ("--id-col customer_id", "no file"),
        ("odd.csv --id-col id --value-cols x", "Pass --decimal '.' or --decimal ','."),
        ("odd.csv --id-col id --value-cols x --time-col t --decimal ,", "--no-dayfirst."),
        ("odd.csv --id-col id --value-cols x --time-col t --decimal , --dayfirst", "one sequence"),
        ("odd.csv --id-col id --token-col x --encoding utf-16", "--encoding 'cp1251'"),
        ("old.csv --id-col id --token-col x", "Windows-1252 (cp1252). If its letters"),
        ("old.csv --id-col id --token-col x", "as in --encoding 'cp1251'."),
        ("odd.csv --text-col x --split letters", "--split letters"),
    ],
)
def test_mistakes_get_a_message_and_no_traceback(shoppers, capsys, arguments, message):
    shoppers[:800].to_csv("events.csv", index=False)
    Path("odd.csv").write_text("id;t;x\n1;03/04/2024;1,234\n")
    Path("old.csv").write_bytes("id,x\n1,молоко\n".encode("cp1251"))
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--id-col who,card --time-col day,hour",
            {"ids": ["who", "card"], "times": ["day", "hour"]},
        ),
        ("--id-col who --basket-col card", {"basket": "card"}),
        ("--id-col who --time-col card --basket-every 2", {"basket_every": 2}),
        ("--window 4 --time-col day --keep-order", {"window": 4, "basket": None}),
    ],
)
@pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
def test_flags_for_baskets_windows_and_several_columns(flags, expected):
    rows = [f"{i % 3}~{i % 2}~2024-03-{i + 13}~09:{i + 10}~{'ab'[i % 2]}" for i in range(12)]
    Path("a.csv").write_text("\n".join(["who~card~day~hour~what", *rows]))
    args = _parser().parse_args(f"a.csv --sep ~ --token-col what {flags}".split())
    columns = _loaders(args).tokenizer.columns
    assert {name: getattr(columns, name) for name in expected} == expected


@pytest.mark.slow
def test_a_table_beyond_memory_is_sent_to_a_cache(shoppers, capsys, monkeypatch):
    table = shoppers[:400].assign(double=shoppers["amount"] * 2)
    table.to_csv("events.csv", sep="~", index=False)
    flags = "events.csv --sep ~ --id-col customer_id --token-col token --value-cols amount,double"
    assert main([*flags.split(), "--cache-dir", "cache", "--epochs", "1"]) == 0
    assert "double error" in capsys.readouterr().out
    assert [len(list(x.glob("*.json"))) for x in Path("cache").iterdir() if x.is_dir()] == [1]
    monkeypatch.setattr("mltrain.read.sizes._size", lambda src: (1e12, 1e14))
    assert main(flags.split()) == 2
    assert "Pass --cache-dir 'cache'" in capsys.readouterr().err


@pytest.mark.slow
def test_the_next_event_with_a_table_of_items(shoppers, capsys):
    shoppers[:600].to_csv("events.csv", index=False)
    Path("items.csv").write_text("token,aisle\nmilk,cold\nkefir,cold\nbeer,cold\n")
    roles = "--id-col customer_id --token-col token --time-col time --basket-col time"
    assert (
        main(f"events.csv {roles} --next --valid-last 1 --items items.csv --epochs 1".split()) == 0
    )
    assert "co-occurrence" in capsys.readouterr().out
    found = load_pretrained("mltrain-model").recommend("events.csv", among=["kefir"])
    assert found["customer_id"].tolist() == shoppers[:600]["customer_id"].unique().tolist()
