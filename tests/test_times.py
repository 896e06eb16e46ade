"""The times of logs, times in several columns, and the clock that new data shares with training."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from dateutil import tz

from mltrain.all import MLTrainError, SequenceDataLoaders, load_pretrained, masked_learner
from mltrain.read.events import Columns, tidy_events

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
TIMES = pd.Series(pd.date_range("2008-11-09 00:03:05", periods=40, freq="41777s"))


def log(times, n_ids=4):
    n = np.arange(len(times))
    return pd.DataFrame({"who": n % n_ids, "what": n % 7, "when": list(times)})


def load(src, time_col="when", **options):
    options = {"time_features": True, "valid_pct": 0} | options
    return SequenceDataLoaders.from_events(src, "who", "what", time_col, **options)


def parsed(table, time="when", until=None):
    "The times of `table` in the order of its rows, and what is said about them."
    events = tidy_events(table, Columns("who", "what", time), notes := [], until)
    return events["time"].sort_index(), " ".join(notes)


def encoded(dls, src, **options):
    "What the model is told of the times of `src`, and what the user is told."
    with warnings.catch_warnings(record=True, action="always") as said:
        data = dls.test_dl(src, **options).dataset
    return data.fields["context"], " ".join(str(x.message) for x in said)


@pytest.mark.parametrize(
    "spelling",
    [
        "%y%m%d %H%M%S",
        "%d%m%y %H%M%S",
        "%y%m%d %H:%M:%S",
        "%Y%m%d %H%M%S",
        "%Y%m%d_%H%M%S",
        "%Y%m%dT%H%M%SZ",
        "%Y%m%d-%H:%M:%S:000",
        "%Y-%m-%d-%H.%M.%S.000000",
        "%Y-%m-%d_%H-%M-%S",
        "%Y/%m/%d %H:%M:%S",
        "[%Y-%m-%d %H:%M:%S,000]",
        "[%d/%b/%Y:%H:%M:%S -0700]",
        "[%a %b %d %H:%M:%S.000000 %Y]",
        "%a %b %d %H:%M:%S PST %Y",
        "%a, %d %b %Y %H:%M:%S +0100",
        "%d-%b-%Y %H:%M:%S.000",
    ],
)
def test_times_as_logs_write_them(spelling):
    times = parsed(log(TIMES.dt.strftime(spelling)))[0]
    assert times.dt.tz_localize(None).tolist() == TIMES.tolist()


@pytest.mark.parametrize(
    "spelling",
    [
        "%b %d %H:%M:%S",
        "%d %b %H:%M:%S",
        "%m-%d %H:%M:%S.000",
        "[%m.%d %H:%M:%S]",
        "I%m%d %H:%M:%S",
    ],
)
@pytest.mark.parametrize("start", ["2022-12-20", "2023-02-20", "2024-02-20"])
def test_times_with_no_year_keep_their_gaps(spelling, start):
    true = TIMES - TIMES[0] + pd.Timestamp(start)
    times, said = parsed(log(true.dt.strftime(spelling)))
    assert (times - times[0]).tolist() == (true - true[0]).tolist()
    assert ("New Year" in said) == ("-12-" in start)


@pytest.mark.parametrize("order", ["time", "newest first", "id", "shuffled"])
@pytest.mark.parametrize(
    ("spelling", "start", "step"),
    [("%H:%M:%S", "2024-01-01 23:30", "97s"), ("%b %d %H:%M", "2022-12-24", "11h")],
)
def test_rows_in_any_order_past_midnight_and_new_year(order, spelling, start, step):
    table = log(pd.date_range(start, periods=40, freq=step)).assign(who=np.arange(40) // 8)
    table = {
        "time": table.assign(who=np.arange(40) % 4),
        "newest first": table[::-1],
        "id": table.sort_values("who", ascending=False, kind="stable"),
        "shuffled": table.sample(frac=1, random_state=0),
    }[order].reset_index(drop=True)
    true, written = table["when"], table.assign(when=table["when"].dt.strftime(spelling))
    times = parsed(written)[0]
    assert (times - times.min()).tolist() == (true - true.min()).tolist()
    cut = true.sort_values().iloc[30]
    early = parsed(written, until=cut.strftime(spelling))[0]
    assert early.index.tolist() == table.index[true < cut].tolist()


def test_a_clock_over_several_days_with_a_late_line():
    true = pd.Series(pd.date_range("2024-01-01 23:59", periods=60, freq="97min"))
    true[1], true[2] = true[0] + pd.Timedelta("2min"), true[0] + pd.Timedelta("30s")
    times = parsed(log(true.dt.time))[0]
    assert (times - times[0]).tolist() == (true - true[0]).tolist()


def test_shuffled_times_of_one_day_are_sorted_by_the_clock():
    true = pd.Series(pd.date_range("1970-01-01 01:00", periods=40, freq="33min"))
    true = true.sample(frac=1, random_state=0)
    times, said = parsed(log(true.dt.strftime("%H:%M")))
    assert times.tolist() == true.tolist() and "within one day" in said


def test_a_guess_at_a_short_date_is_told_and_remembered():
    assert "time_format" in parsed(log(TIMES.dt.strftime("%y%m%d %H%M%S")))[1]
    table = log(TIMES.dt.strftime("%d%m%y %H%M%S"))
    dls = load(table)
    assert torch.equal(encoded(dls, table[:2])[0], encoded(dls, log(TIMES)[:2])[0])


@pytest.mark.parametrize("spelling", ["%y/%m/%d %H:%M:%S", "%j|%Y|%H.%M.%S", "%y%m%d%H%M%S"])
def test_time_format(spelling):
    table = log(TIMES.dt.strftime(spelling))
    table = table.astype({"when": int}) if "%d%H" in spelling else table
    dls, want = (
        load(table, time_format=spelling, until="2008-11-20"),
        load(log(TIMES), until="2008-11-20"),
    )
    torch.testing.assert_close(dls.train_ds.fields, want.train_ds.fields)
    for new in (table, log(TIMES.astype(str))):
        assert torch.equal(encoded(dls, new)[0], encoded(want, log(TIMES))[0])


def test_time_format_keeps_the_local_hour_of_each_offset():
    times = pd.Series(pd.date_range("2024-03-25", periods=40, freq="7h", tz="Europe/Oslo"))
    got = load(log(times.dt.strftime("%z %d|%m|%Y %H")), time_format="%z %d|%m|%Y %H")
    torch.testing.assert_close(got.train_ds.fields, load(log(times)).train_ds.fields)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time_format": "%d.%m.%Y"}, "time_format='%d.%m.%Y', but data row 1"),
        ({"time_format": "%Q"}, "not understood"),
        ({"time_format": "YYYY-MM-DD"}, "must be a format"),
        ({"until": "Nov 12"}, "must be a date"),
        ({"time_col": ["when", "hour"]}, "no column 'hour'"),
    ],
)
def test_bad_times_are_refused(options, message):
    with pytest.raises(MLTrainError, match=message):
        load(log(TIMES.astype(str)), **options)


DATEUTIL = pytest.param(
    tz.gettz("Europe/Oslo"),
    marks=pytest.mark.skipif(pd.__version__ < "3", reason="pandas 2.2 fails on such a zone"),
)
AT = TIMES.dt
PARTS = {
    "named": dict(
        sec=AT.second, Day=AT.day, Hour=AT.hour, Year=AT.year, min=AT.minute, Month=AT.month
    ),
    "placed": dict(a=AT.year, b=AT.month, c=AT.day, e=AT.hour, f=AT.minute, g=AT.second),
    "cards": dict(Year=AT.year, Month=AT.month, Day=AT.day, Time=AT.strftime("%H:%M:%S")),
    "syslog": dict(Year=AT.year, Month=AT.strftime("%b"), Date=AT.day, Time=AT.time),
    "year apart": dict(year=AT.year, stamp=AT.strftime("%b %d %H:%M:%S")),
    "typed": dict(Date=AT.normalize(), Time=AT.time),
    "duration": dict(Date=AT.date, Time=TIMES - AT.normalize()),
    "time first": dict(Time=AT.strftime("%I:%M:%S %p"), Date=AT.strftime("%d/%m/%Y")),
    "hdfs": dict(Date=AT.strftime("%y%m%d").astype(int), Time=AT.strftime("%H%M%S").astype(int)),
    "figures": dict(Date=AT.strftime("%Y%m%d"), Time=AT.strftime("%H%M%S").astype(int)),
    "hours": dict(date=AT.date, hour=AT.hour, minute=AT.minute, second=AT.second),
    "apache": dict(a=AT.strftime("[%d/%b/%Y:%H:%M:%S"), b="+0000]"),
}


@pytest.mark.parametrize("parts", PARTS.values(), ids=PARTS)
def test_a_time_in_several_columns(parts):
    table = log(TIMES).assign(**parts)
    assert parsed(table, list(parts))[0].dt.tz_localize(None).tolist() == TIMES.tolist()


@pytest.mark.parametrize("names", [["year", "month", "day"], ["day", "year", "month"], [0, 1, 2]])
def test_a_date_alone_in_several_columns(names):
    parts = {"year": AT.year, "month": AT.month, "day": AT.day}
    table = pd.concat(
        [log(TIMES).assign(**parts), pd.DataFrame(dict(enumerate(parts.values())))], axis=1
    )
    assert parsed(table, names)[0].tolist() == AT.normalize().tolist()
    assert set(parsed(table, ["year", "month"])[0]) == {pd.Timestamp("2008-11-01")}
    with pytest.raises(MLTrainError, match="'9 13 2008'"):
        parsed(table.assign(month=13), ["year", "month", "day"])


def test_the_number_of_a_day_and_a_time():
    table = log(range(2)).assign(day=[1, 400], at=[5, 2359])
    assert (parsed(table, ["day", "at"])[0] / 60).tolist() == [1445, 401 * 1440 - 1]


@pytest.mark.parametrize("cells", [["081109 203615", "junk"], ["Mar 10 12:00", "Mar 32 12:00"]])
def test_the_bad_row_of_a_log_is_the_one_named(cells):
    with pytest.raises(MLTrainError, match="data row 2"):
        parsed(log(cells))


@pytest.mark.parametrize("cells", [["17/06/09 20:10", "17/06/10 20:10"], ["Jan 23", "Feb 23"]])
def test_a_number_that_may_be_the_year_is_told(cells):
    assert "time_format" in parsed(log(cells))[1]


def test_parts_with_no_date_count_seconds_and_a_blank_part_is_no_time():
    table = log(range(4), 1).assign(day=[1, 1, 2, 2], hour=[0, 23, None, 5])
    times, said = parsed(table, ["day", "hour"])
    assert (times / 3600).tolist() == [24, 47, 47, 53] and "no time" in said


@pytest.mark.parametrize("zone", ["Europe/Oslo", DATEUTIL, "UTC", "UTC+05:30"], ids=str)
def test_new_times_are_put_in_the_zone_of_training(zone):
    moments = (TIMES - pd.Timedelta(days=20)).dt.tz_localize("UTC")  # Summer time ends.
    own = moments.dt.tz_convert(zone)
    masked_learner(load(log(own), until="2008-11-01")).save_pretrained("saved")
    dls = load(log(moments), tokenizer="saved", until="2008-11-01")
    want = load(log(own), until="2008-11-01")
    torch.testing.assert_close(dls.train_ds.fields, want.train_ds.fields)
    elsewhere = moments.dt.tz_convert("America/New_York")
    for new in (elsewhere, elsewhere.astype(str), own.dt.tz_localize(None)):
        got, said = encoded(dls, log(new))
        assert torch.equal(got, encoded(want, log(own))[0])
    assert "no zone" in said


def test_a_zone_that_training_lacked_or_only_an_offset_is_named():
    tokyo = log(TIMES.dt.tz_localize("Asia/Tokyo"))
    assert "Asia/Tokyo" in encoded(load(log(TIMES)), tokyo)[1]
    winter, summer = (log(TIMES.astype(str) + offset) for offset in ("+01:00", "+02:00"))
    (got, said), (want, unsaid) = (encoded(load(winter), new) for new in (summer, winter))
    assert torch.equal(got, want) and "summer time" in said and not unsaid


SECONDS = (TIMES - pd.Timestamp(0)) // pd.Timedelta(seconds=1)


@pytest.mark.parametrize(
    ("old", "new", "name"), [(1, 10**3, "milli"), (10**3, 10**9, "nano"), (10**9, 10**6, "micro")]
)
def test_unix_times_are_put_in_the_unit_of_training(old, new, name):
    dls = load(log(SECONDS * old), until=SECONDS[30] * old - old // 2)
    (got, said), want = encoded(dls, log(SECONDS * new)), encoded(dls, log(SECONDS * old))[0]
    torch.testing.assert_close(got, want)
    assert len(got) == 30 and f"{name}seconds" in said


def test_other_numbers_in_another_unit_are_doubted():
    dls = load(table := log(SECONDS - SECONDS[0]))
    assert "same unit" in encoded(dls, table.assign(when=table["when"] * 60))[1]
    assert not encoded(dls, table.assign(when=table["when"] * 3))[1]


def test_unix_times_as_dates():
    dls, want = load(log(SECONDS), time_format="s"), encoded(load(log(TIMES)), log(TIMES))[0]
    for new in (SECONDS, SECONDS * 1000, TIMES):
        assert torch.equal(encoded(dls, log(new))[0], want)


@pytest.mark.parametrize("start", [17 * 10**17, -(10**18), 2**63 + 5])
@pytest.mark.parametrize("dtype", [None, object, str])
def test_large_whole_times_keep_their_order_and_gaps(start, dtype):
    steps = np.random.default_rng(0).permutation(40)
    table = log(steps).assign(when=pd.Series([start + int(step) for step in steps], dtype=dtype))
    got, want = load(table, until=start + 31).train_ds, load(log(steps), until=31).train_ds
    torch.testing.assert_close((got.fields, got.timing), (want.fields, want.timing))


def test_nanoseconds_in_text_keep_their_order():
    cells = ["2024-01-01 00:00:00.000000002", "2024-01-01 00:00:00.000000001"]
    assert parsed(log(cells, 1))[0].diff()[1].value == -1


def test_a_saved_model_reads_a_time_in_several_columns():
    table = log(TIMES).drop(columns="when").assign(**PARTS["hdfs"])
    learn = masked_learner(load(table, ["Date", "Time"]), precision="fp32")
    learn.save_pretrained("saved")
    pd.testing.assert_frame_equal(load_pretrained("saved").embed(table), learn.embed(table))
