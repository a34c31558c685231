import statistics

import pytest

from bench.trace import built_in_trace, read_arrivals, read_trace

CLEAN = "TIMESTAMP,ContextTokens,GeneratedTokens\n18:15,374,44\n18:16,2000,0\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace("Tokens", " tokens"),
        CLEAN.replace(",", " \t").upper(),
        "Requests of May\n\n" + CLEAN + ",,\n\n",
        'GeneratedTokens,"ContextTokens"\n44,"374"\n9,0\n0,2000',
        CLEAN + "Total,2374,44\nAverage:,1187.0,22\n",
        CLEAN.replace("374", "374.0").replace("2000", "2.00E+03"),
        CLEAN.replace(",", ";").replace("374", "3,74E+02").replace("2000", "2000,000"),
    ],
    ids=["clean", "windows", "semicolons", "tabs", "title", "order", "total", "floats", "commas"],
)
def test_a_trace_as_people_save_it(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert read_trace(tmp_path / "t.csv").requests == [(374, 44), (2000, 0)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("2000", "2.000"), "line 3 has a length of '2.000'"),
        (CLEAN.replace("2000", "2,000"), "line 3 has 4 cells"),
        (CLEAN.replace("374", "374.5"), "line 2 has a length of '374.5'"),
        (CLEAN.replace("374", "1e999"), "line 2 has a length of '1e999'"),
        (CLEAN.replace(",44", ""), "line 2 has a length of ''"),
        (CLEAN + ",2374,44\n", "line 4 is the total of the lines above it"),
        (CLEAN + "Gesamt,2374,44\n", "line 4 is the total of the lines above it"),
        ("a,b\n1,2\n", "no header names the columns"),
        ("ContextTokens,GeneratedTokens\n", "holds no request"),
    ],
)
def test_an_ambiguous_trace_names_the_cause(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(ValueError, match=rf"t\.csv.* {message}"):
        read_trace(tmp_path / "t.csv")


def test_a_request_that_happens_to_equal_the_first_two_is_kept(tmp_path):
    (tmp_path / "t.csv").write_text("ContextTokens,GeneratedTokens\n1,1\n1,1\n2,2\n5,1\n")
    assert len(read_trace(tmp_path / "t.csv").requests) == 4


def test_the_built_in_trace_has_the_stated_shape():
    trace = built_in_trace()
    assert statistics.median(prompt for prompt, _ in trace.requests) == pytest.approx(
        1020, rel=0.05
    )
    assert sum(trace.prompts(8192)) == 8192
    assert all(1 <= len_q <= min(len_k, 512) for len_q, len_k in trace.mixed(256))


@pytest.mark.parametrize(
    "times",
    [
        ("2023-11-16 23:59:59.7500000", "2023-11-17 00:00:01.2500000"),
        ("2024-05-10T00:00:00+00:00", "2024-05-10T02:00:01.5+02:00"),
        ("10", "11.5"),
    ],
)
def test_arrivals_count_from_the_first_request(tmp_path, times):
    text = f"TIMESTAMP,ContextTokens,GeneratedTokens\n{times[1]},7,1\n{times[0]},9,2\n"
    (tmp_path / "t.csv").write_text(text)
    assert read_arrivals(tmp_path / "t.csv") == [(0, 9, 2), (1.5, 7, 1)]


@pytest.mark.parametrize(
    ("first", "second", "unit"),
    [
        (45246.7609490741, 45246.7609953704, "serial dates"),
        (0.7609490741, 0.7609953704, "times of day"),
        (1700158546680, 1700158550680, "milliseconds"),
    ],
)
def test_times_that_may_not_be_seconds_are_refused(tmp_path, first, second, unit):
    rows = f",ContextTokens,GeneratedTokens\n{first},7,1\n{second},9,2\n"
    (path := tmp_path / "t.csv").write_text("TIMESTAMP" + rows)
    with pytest.raises(ValueError, match=f"line 2 has a TIMESTAMP of '{first}'.* {unit}"):
        read_arrivals(path)
    path.write_text("seconds" + rows)
    assert read_arrivals(path) == [(0, 7, 1), (second - first, 9, 2)]


@pytest.mark.parametrize("text", [CLEAN, "ContextTokens,GeneratedTokens\n1,1\n"])
def test_arrivals_need_whole_times(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(ValueError, match="line 2 has a TIMESTAMP of"):
        read_arrivals(tmp_path / "t.csv")
